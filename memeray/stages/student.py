"""Student: tuned on labels and soft labels, calibrated on the validation rows, and saved whole."""

from dataclasses import asdict
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa

from memeray.data.roles import TRAIN, VAL
from memeray.inference import saved
from memeray.progress import Report, say
from memeray.reports.model_card import write_card
from memeray.runtime.train import train
from memeray.stages.backbones import student_reader
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline, once, worksite
from memeray.stages.rows import corpus_rows
from memeray.stages.saved_models import starting_model
from memeray.stages.soft_labels import soft_labels
from memeray.stages.sources import full_names
from memeray.stages.student_plan import StudentPlan, plan_student
from memeray.store.artifacts import Artifact
from memeray.store.location import Location


@once
def student(pipeline: Pipeline) -> Artifact:
    plan = plan_student(pipeline)

    def build(job: Job) -> dict[str, Any]:
        out, own = job.folder / saved.IN_ARTIFACT, plan.settings.student
        if plan.epochs < own.epochs:
            say(f"student: student.max_steps={own.max_steps} allows {plan.epochs} of the {own.epochs} epochs")
        result = train(partial(_train, plan, out, job.checkpoint), job.cluster, job.report)
        _write_provenance(pipeline, out, result)
        return result

    return pipeline.make(plan.spec, build, list(plan.upstream.values()))


def _write_provenance(pipeline: Pipeline, model: Location, result: dict[str, Any]) -> None:
    """The rows that the model has seen, and its card."""
    settings, seen = pipeline.settings, plan_student(pipeline).rows
    dataset = ingest(pipeline, settings.data.source)
    if settings.dapt.epochs:
        corpus = corpus_rows(pipeline, settings.dapt.data or settings.data.source)
        seen = pd.concat([seen, corpus.assign(role=saved.PRETRAINING)])
    if start := starting_model(pipeline):
        seen = pd.concat([seen, start.seen().assign(role=saved.EARLIER_TASK)])
    (model / saved.SEEN).write_table(pa.Table.from_pandas(seen[["fingerprint", "role"]], preserve_index=False))
    card = {
        "data": {
            **full_names(settings.data),
            "fingerprint": dataset.shards.fingerprint,
            "classes": dataset.shards.classes,
            "rows": seen["role"].value_counts().to_dict(),
        },
        "settings": settings.of_the_model(),
        "backbone_revision": student_reader(pipeline).pretrained.revision,
        "teacher": soft_labels(pipeline, TRAIN).result["members"] if settings.distill.weight else None,
    } | {name: result[name] for name in ("metrics", "trainable_parameters", "total_parameters")}
    write_card(model, card)


def _train(plan: StudentPlan, out: Location, checkpoint: Location, report: Report) -> dict[str, Any]:
    from memeray.evaluation.calibrate import fit_calibration
    from memeray.evaluation.metrics import describe, score_table
    from memeray.inference.torch_model import save_student
    from memeray.models.bitfit import count_parameters
    from memeray.training import workers
    from memeray.training.classifier import score
    from memeray.training.loop import best_epoch

    site, task = worksite(plan.settings.precision, plan.settings.cluster, checkpoint, report), plan.task
    model = site.compute.place(plan.new_student(plan.load_backbone()))
    position = plan.fit(model, site)
    val = task.numbers(VAL)
    labels, logits = task.labels[val], score(model, task, val, site)
    calibration = fit_calibration(labels, logits)
    if workers.rank() == 0:
        head = asdict(model.head.shape)
        description = saved.Description(
            plan.reader.encoder, head, plan.classes, calibration, plan.ocr, plan.overlaid, plan.settings.precision
        )
        save_student(model, description, out)
    figures = {
        "metrics": {VAL: describe(score_table(labels, logits, calibration))},
        "best_epoch": best_epoch(position.history),
    }
    return figures | count_parameters(model) | position.summary()
