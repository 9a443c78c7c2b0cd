"""What a student is trained from, and how a worker trains it. `student` and a sweep's trials both go through here."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from memeray.config.settings import Settings
from memeray.data.examples import Examples
from memeray.data.ocr import OcrRule
from memeray.data.roles import HELD_OUT, POOL, TRAIN, VAL
from memeray.models.gate import gate
from memeray.progress import say
from memeray.runtime.feed import RayFeed
from memeray.runtime.process import in_background
from memeray.runtime.room import has_room_for_two
from memeray.stages import dapt
from memeray.stages.backbones import Reader, student_reader, teacher_readers
from memeray.stages.imported_labels import checked_auroc
from memeray.stages.inputs import inputs_for
from memeray.stages.pipeline import Pipeline, once
from memeray.stages.probe import warn_of_a_weak_teacher
from memeray.stages.rows import classes_of, role_settings, rows_of
from memeray.stages.soft_labels import logits_for, soft_labels, taught_roles
from memeray.stages.sources import find_source, ocr_rule
from memeray.store.artifacts import Artifact, Spec, by_stage

if TYPE_CHECKING:
    from memeray.models.backbone import Backbone
    from memeray.models.student import Student
    from memeray.training.checkpoint import Position
    from memeray.training.classifier import Task
    from memeray.training.loop import Worksite

_TEACHING = ("soft-labels", "pool-labels", "pool-inputs")


@dataclass(frozen=True)
class StudentPlan:
    settings: Settings
    reader: Reader
    """With DAPT's weights, where there is DAPT."""
    upstream: dict[str, Artifact]
    """By stage."""
    classes: tuple[str, ...]
    rows: pd.DataFrame
    """Training and validation rows, then the pool's."""
    role_settings: dict[str, Any]
    examples: Examples
    teacher_logits: np.ndarray | None
    ocr: OcrRule | None
    overlaid: OcrRule | None

    def under(self, settings: Settings) -> Self:
        """For settings that need the same artifacts, or the same less the soft labels."""
        if settings.distill.weight:
            return replace(self, settings=settings)
        upstream = {stage: artifact for stage, artifact in self.upstream.items() if stage not in _TEACHING}
        return replace(self, settings=settings, upstream=upstream, teacher_logits=None)

    @property
    def spec(self) -> Spec:
        settings = self.settings
        own = settings.pick("precision", "student", *["distill"] * bool(settings.distill.weight))
        return Spec(
            "student",
            3,
            own | self.role_settings | {"student.seed": settings.student_seed},
            {stage: artifact.key for stage, artifact in self.upstream.items()}
            | {"backbone": self.reader.pretrained.revision},
            settings.names("data.source", "student", "distill"),
        )

    @cached_property
    def distilled(self) -> np.ndarray:
        """Whether each row passes the gate."""
        if self.teacher_logits is None:
            return np.full(len(self.rows), False)
        distill = self.settings.distill
        return gate(self.teacher_logits, distill.temperature, distill.tau) & (self.rows["role"] != VAL).to_numpy()

    @property
    def training_rows(self) -> np.ndarray:
        """A row of the pool that the gate shuts out has no loss, so it is not run."""
        return np.flatnonzero((self.rows["role"] == TRAIN).to_numpy() | self.distilled)

    @property
    def epochs(self) -> int:
        """At most."""
        own = self.settings.student
        steps = math.ceil(len(self.training_rows) / own.batch_size)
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
        head = HeadShape(own.head, len(self.classes), own.head_width, own.dropout)
        return Student(backbone, head, own.tuning, own.patch_drop)

    def fit(self, model: "Student", site: "Worksite", pause_after: int | None = None) -> "Position":
        from memeray.training.classifier import fit_classifier

        settings = self.settings
        return fit_classifier(
            model,
            self.task,
            settings.student.model_copy(update={"epochs": self.epochs}),
            settings.student_seed,
            replace(site, micro_batch=model.rows_at_once(site.micro_batch)),
            training_rows=self.training_rows,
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
    if settings.distill.weight and settings.distill.unlabelled:
        find_source(pipeline, settings.distill.unlabelled)
    if settings.distill.weight:
        (checked_auroc if settings.teacher.soft_labels else teacher_readers)(pipeline)


def _tell_of_failure(teaching: Future[Artifact]) -> None:
    if error := teaching.exception():
        say(f"The teacher failed, and DAPT goes on: {error}")


def _adapt(pipeline: Pipeline) -> Artifact:
    """The teacher needs nothing from DAPT, so it works meanwhile if both fit."""
    settings, is_adapted = pipeline.settings, pipeline.store.find(dapt.dapt_spec(pipeline))
    if is_adapted or not settings.distill.weight or not has_room_for_two(settings.cluster):
        return dapt.dapt(pipeline)
    teaching = in_background(lambda: soft_labels(pipeline, TRAIN))
    teaching.add_done_callback(_tell_of_failure)
    adapted = dapt.dapt(pipeline)
    teaching.result()
    return adapted


@once
def plan_student(pipeline: Pipeline) -> StudentPlan:
    """Makes whatever is missing upstream."""
    check_names(pipeline)
    settings, reader = pipeline.settings, student_reader(pipeline)
    roles = taught_roles(pipeline) if settings.distill.weight else [TRAIN]
    rows = pd.concat([rows_of(pipeline, role) for role in roles], ignore_index=True)
    adapted = _adapt(pipeline) if settings.dapt.epochs else None
    tuned_from = dapt.adapted_reader(pipeline, adapted) if adapted else reader
    inputs, examples = _inputs(pipeline, tuned_from, TRAIN)
    upstream, logits = by_stage(filter(None, [inputs, adapted])), None
    if settings.distill.weight:
        warn_of_a_weak_teacher(pipeline)
        if POOL in roles:
            upstream["pool-inputs"], of_the_pool = _inputs(pipeline, tuned_from, POOL)
            examples += of_the_pool
        # Nothing is distilled on the validation rows, which imported labels need not cover.
        logits = np.zeros((len(rows), len(classes_of(pipeline))), dtype=np.float32)
        for role in roles:
            labels, is_own = soft_labels(pipeline, role), (rows["role"] == role).to_numpy()
            upstream[labels.spec.stage], logits[is_own] = labels, logits_for(rows[is_own], labels)
    return StudentPlan(
        settings,
        tuned_from,
        upstream,
        classes_of(pipeline),
        # Another dataset's ids may be the task's too, and a row's key decides its place in an epoch.
        rows.assign(split=rows["split"].mask(rows["role"] == POOL, POOL)),
        role_settings(pipeline),
        examples,
        logits,
        ocr_rule(pipeline, settings.data.source),
        find_source(pipeline, settings.data.source).overlaid,
    )


def held_out_inputs(pipeline: Pipeline) -> tuple[Artifact, Examples]:
    return _inputs(pipeline, plan_student(pipeline).reader, HELD_OUT)


def _inputs(pipeline: Pipeline, tuned_from: Reader, role: str) -> tuple[Artifact, Examples]:
    # Tokens and pixels are the same after DAPT, which has prepared them already.
    return inputs_for(pipeline, tuned_from if tuned_from.encoder.has_frozen_part else student_reader(pipeline), role)
