"""What a student is trained from, and how a worker trains it. `student` and a sweep's trials both go through here."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from memeray.config.settings import Settings
from memeray.data.examples import Examples
from memeray.data.ocr import OcrRule
from memeray.data.roles import TRAIN
from memeray.progress import say
from memeray.runtime.feed import RayFeed
from memeray.runtime.process import in_background
from memeray.runtime.room import has_room_for_two
from memeray.stages import dapt
from memeray.stages.backbones import Reader, student_reader, teacher_readers
from memeray.stages.ingest import labelled_rows
from memeray.stages.inputs import prepare_inputs
from memeray.stages.pipeline import Pipeline, once
from memeray.stages.soft_labels import logits_for, soft_labels
from memeray.stages.sources import find_source, ocr_rule
from memeray.store.artifacts import Artifact, Spec

if TYPE_CHECKING:
    from memeray.models.backbone import Backbone
    from memeray.models.student import Student
    from memeray.training.checkpoint import Position
    from memeray.training.classifier import Task
    from memeray.training.loop import Worksite


@dataclass(frozen=True)
class StudentPlan:
    settings: Settings
    reader: Reader
    """With DAPT's weights, where there is DAPT."""
    upstream: dict[str, Artifact]
    """By stage."""
    classes: tuple[str, ...]
    rows: pd.DataFrame
    examples: Examples
    teacher_logits: np.ndarray | None
    ocr: OcrRule | None
    overlaid: OcrRule | None

    def under(self, settings: Settings) -> Self:
        """For settings that need the same artifacts, or the same less the soft labels."""
        if settings.distill.weight:
            return replace(self, settings=settings)
        upstream = {stage: artifact for stage, artifact in self.upstream.items() if stage != "soft-labels"}
        return replace(self, settings=settings, upstream=upstream, teacher_logits=None)

    @property
    def spec(self) -> Spec:
        settings = self.settings
        own = settings.pick("precision", "student", "data.holdout", *["distill"] * bool(settings.distill.weight))
        return Spec(
            "student",
            3,
            own | {"student.seed": settings.student_seed},
            {stage: artifact.key for stage, artifact in self.upstream.items()}
            | {"backbone": self.reader.pretrained.revision},
            settings.names("data.source", "student.backbone"),
        )

    @property
    def epochs(self) -> int:
        """At most."""
        own = self.settings.student
        steps = math.ceil((self.rows["role"] == TRAIN).sum() / own.batch_size)
        return min(own.epochs, max(1, own.max_steps // steps)) if own.max_steps else own.epochs

    @property
    def task(self) -> "Task":
        from memeray.training.classifier import Task

        return Task(self.rows, RayFeed(self.examples), len(self.classes))

    def load_backbone(self) -> "Backbone":
        return self.reader.encoder.load(self.reader.pretrained.folder())

    def new_student(self, backbone: "Backbone") -> "Student":
        import torch

        from memeray.models.heads import HeadShape
        from memeray.models.student import Student

        own = self.settings.student
        torch.manual_seed(self.settings.student_seed)
        return Student(backbone, HeadShape(own.head, len(self.classes), own.head_width, own.dropout), own.tuning)

    def fit(self, model: "Student", site: "Worksite", pause_after: int | None = None) -> "Position":
        from memeray.training.classifier import fit_classifier

        settings = self.settings
        return fit_classifier(
            model,
            self.task,
            settings.student.model_copy(update={"epochs": self.epochs}),
            settings.student_seed,
            site,
            teacher_logits=self.teacher_logits,
            distill=settings.distill,
            pause_after=pause_after,
        )


def check_names(pipeline: Pipeline) -> None:
    """Whatever is misnamed or cannot be had should fail now, not after hours of DAPT."""
    settings = pipeline.settings
    find_source(pipeline, settings.data.source)
    ocr_rule(pipeline, settings.data.source)
    if settings.dapt.data:
        find_source(pipeline, settings.dapt.data)
    student_reader(pipeline)
    if settings.distill.weight:
        teacher_readers(pipeline)


def _tell_of_failure(teaching: Future[Artifact]) -> None:
    if error := teaching.exception():
        say(f"The teacher failed, and DAPT goes on: {error}")


def _adapt(pipeline: Pipeline) -> Artifact:
    """The teacher needs nothing from DAPT, so it works meanwhile if both fit."""
    settings, is_adapted = pipeline.settings, pipeline.store.find(dapt.dapt_spec(pipeline))
    if is_adapted or not settings.distill.weight or not has_room_for_two(settings.cluster):
        return dapt.dapt(pipeline)
    teaching = in_background(lambda: soft_labels(pipeline))
    teaching.add_done_callback(_tell_of_failure)
    adapted = dapt.dapt(pipeline)
    teaching.result()
    return adapted


@once
def plan_student(pipeline: Pipeline) -> StudentPlan:
    """Makes whatever is missing upstream."""
    check_names(pipeline)
    settings, reader = pipeline.settings, student_reader(pipeline)
    dataset, rows = labelled_rows(pipeline)
    adapted = _adapt(pipeline) if settings.dapt.epochs else None
    tuned_from = dapt.adapted_reader(pipeline, adapted) if adapted else reader
    # Tokens and pixels are the same after DAPT, which has prepared them already.
    inputs = prepare_inputs(pipeline, settings.data.source, tuned_from if reader.encoder.has_frozen_part else reader)
    labels = soft_labels(pipeline) if settings.distill.weight else None
    return StudentPlan(
        settings,
        tuned_from,
        {artifact.spec.stage: artifact for artifact in (inputs, adapted, labels) if artifact},
        dataset.shards.classes,
        rows,
        Examples.of(rows, inputs.folder),
        logits_for(rows, labels) if labels else None,
        ocr_rule(pipeline, settings.data.source),
        find_source(pipeline, settings.data.source).overlaid,
    )
