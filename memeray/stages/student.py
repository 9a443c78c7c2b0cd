"""Student: tuned on labels and soft labels, calibrated on the validation rows, and saved whole."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memeray.config.settings import Settings
from memeray.data.examples import Examples
from memeray.data.roles import VAL
from memeray.inference import saved
from memeray.progress import Report
from memeray.reports.model_card import model_card
from memeray.runtime.feed import RayFeed
from memeray.runtime.train import train_on_workers
from memeray.stages import dapt
from memeray.stages.backbones import Reader, student_reader, teacher_readers
from memeray.stages.ingest import find_source, full_name, labelled_rows
from memeray.stages.inputs import prepare_inputs
from memeray.stages.pipeline import Job, Pipeline, once, worksite
from memeray.stages.soft_labels import logits_for, soft_labels
from memeray.stages.teacher import teacher
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location


@once
def student(pipeline: Pipeline) -> Artifact:
    settings = pipeline.settings
    distils = settings.distill.weight > 0
    # Whatever is misnamed or cannot be had should fail now, not after hours of DAPT.
    find_source(pipeline, settings.data.source)
    if settings.dapt.data:
        find_source(pipeline, settings.dapt.data)
    reader = student_reader(pipeline)
    if distils:
        teacher_readers(pipeline)

    dataset, rows = labelled_rows(pipeline)
    adapted = dapt.dapt(pipeline) if settings.dapt.epochs else None
    labels = soft_labels(pipeline) if distils else None
    inputs = prepare_inputs(pipeline, settings.data.source, reader)
    upstream = [artifact for artifact in (inputs, adapted, labels) if artifact]
    spec = Spec(
        "student",
        1,
        settings.pick("seed", "precision", "student", "data.holdout", *["distill"] * distils),
        {artifact.spec.stage: artifact.key for artifact in upstream} | {"backbone": reader.pretrained.revision},
        settings.names("data.source", "student.backbone"),
    )

    def build(job: Job) -> dict[str, Any]:
        training = StudentTraining(
            settings,
            reader,
            adapted.folder / dapt.BACKBONE if adapted else None,
            dataset.shards.classes,
            rows,
            Examples.of(rows, inputs.folder),
            logits_for(rows, labels) if labels else None,
            job.folder / saved.IN_ARTIFACT,
            job.checkpoint,
        )
        result = train_on_workers(training, pipeline.resources, job.folder, job.report)
        _write_provenance(pipeline, training.out, result)
        return result

    return pipeline.make(spec, build, upstream)


def _write_provenance(pipeline: Pipeline, model: Location, result: dict[str, Any]) -> None:
    """The rows that the model has seen, and its card."""
    settings, (dataset, seen) = pipeline.settings, labelled_rows(pipeline)
    if settings.dapt.epochs:
        corpus = dapt.corpus_rows(pipeline, settings.dapt.data or settings.data.source)
        seen = pd.concat([seen, corpus.assign(role=saved.PRETRAINING)])
    (model / saved.SEEN).write_table(pa.Table.from_pandas(seen[["fingerprint", "role"]], preserve_index=False))
    card = {
        "data": {
            "source": full_name(settings.data.source),
            "fingerprint": dataset.shards.fingerprint,
            "classes": dataset.shards.classes,
            "rows": seen["role"].value_counts().to_dict(),
        },
        "settings": settings.model_dump(mode="json", exclude={"cluster", "report", "promote"}),
        "backbone_revision": student_reader(pipeline).pretrained.revision,
        "teacher": teacher(pipeline).result["members"] if settings.distill.weight else None,
    } | {name: result[name] for name in ("metrics", "trainable_parameters", "total_parameters")}
    (model / saved.CARD).write_json(card)
    (model / "README.md").write_bytes(model_card(card).encode())


@dataclass(frozen=True)
class StudentTraining:
    """What each worker runs."""

    settings: Settings
    reader: Reader
    adapted_backbone: Location | None
    classes: tuple[str, ...]
    rows: pd.DataFrame
    examples: Examples
    teacher_logits: np.ndarray | None
    out: Location
    checkpoint: Location

    def __call__(self, report: Report) -> dict[str, Any]:
        import torch

        from memeray.evaluation.calibrate import fit_calibration
        from memeray.evaluation.metrics import describe, score_table
        from memeray.inference.detector import save_student
        from memeray.models.bitfit import count_parameters
        from memeray.models.heads import HeadShape
        from memeray.models.student import Student
        from memeray.training import workers
        from memeray.training.classifier import Task, fit_classifier, score
        from memeray.training.loop import best_epoch

        settings, own = self.settings, self.settings.student
        site = worksite(settings.precision, settings.cluster, self.checkpoint, report)
        folder = self.adapted_backbone.local() if self.adapted_backbone else self.reader.pretrained.folder()
        backbone = self.reader.encoder.load(folder)
        head = HeadShape(own.head, len(self.classes), own.head_width, own.dropout)
        torch.manual_seed(settings.seed)
        model = site.compute.place(Student(backbone, head, own.tuning))

        task = Task(self.rows, RayFeed(self.examples), len(self.classes))
        position = fit_classifier(
            model, task, own, settings.seed, site, teacher_logits=self.teacher_logits, distill=settings.distill
        )
        val = task.numbers(VAL)
        labels, logits = task.labels[val], score(model, task, val, site)
        calibration = fit_calibration(labels, logits)
        if workers.rank() == 0:
            save_student(
                model, saved.Description(self.reader.encoder, asdict(head), self.classes, calibration), self.out
            )
        figures = {
            "metrics": {VAL: describe(score_table(labels, logits, calibration))},
            "best_epoch": best_epoch(position.history),
        }
        return figures | count_parameters(model) | position.summary()
