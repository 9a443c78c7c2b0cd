"""Probe: a linear model on the student's own frozen encoder, which a teacher has to beat to be worth its cost."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from memeray.config.settings import ROLE_KEYS
from memeray.data.examples import EMBEDDINGS_AT_ONCE, Examples, in_batches
from memeray.data.roles import TRAIN, assign_folds
from memeray.inference.calibration import margins
from memeray.stages.backbones import student_reader
from memeray.stages.inputs import inputs_for
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.stages.rows import classes_of, labelled_rows, rows_of
from memeray.stages.soft_labels import logits_for, soft_labels, write_logits
from memeray.store.artifacts import Artifact, Spec, digest

_WEIGHTS = "probe.safetensors"
_FOLDS = 5
# Its embeddings are held in memory.
_MOST_ROWS = 50_000


@once
def probe(pipeline: Pipeline) -> Artifact:
    rows, upstream = _fitted_rows(pipeline), _frozen(pipeline, TRAIN)[0]

    def build(job: Job) -> dict[str, Any]:
        from memeray.evaluation.probe import fit_probe

        folds = assign_folds(rows["fingerprint"], np.full(len(rows), True), _FOLDS)
        embeddings = _embeddings(pipeline, TRAIN, rows.index.to_numpy())
        classes, c = len(classes_of(pipeline)), pipeline.settings.ablate.probe_c
        weights, figures = fit_probe(embeddings, rows["label"].to_numpy(), folds, classes, c)
        (job.folder / _WEIGHTS).write_bytes(safetensors.numpy.save({"weights": weights}))
        return figures

    spec = Spec("probe", 1, pipeline.settings.pick("ablate.probe_c", *ROLE_KEYS), {"embeddings": upstream.key})
    return pipeline.make(spec, build, [upstream])


@once
def probe_scores(pipeline: Pipeline, role: str) -> Artifact:
    """Its logits for those of `rows_of(role)` that it was not fitted on."""
    fitted, upstream, rows = probe(pipeline), _frozen(pipeline, role)[0], rows_of(pipeline, role)
    rows = rows[rows["role"] != TRAIN]

    def build(job: Job) -> dict[str, Any]:
        from memeray.evaluation.probe import probe_logits

        weights = safetensors.numpy.load((fitted.folder / _WEIGHTS).read_bytes())["weights"]
        write_logits(
            job.folder, rows, probe_logits(weights, _embeddings(pipeline, role, rows.index.to_numpy())).tolist()
        )
        return {}

    inputs = {"probe": fitted.key, "embeddings": upstream.key, "rows": digest(rows["id"].tolist())}
    return pipeline.make(Spec("probe-scores", 1, inputs=inputs), build, [fitted])


def warn_of_a_weak_teacher(pipeline: Pipeline) -> None:
    """A teacher without folds has learnt its training rows' labels, so they say nothing of it."""
    from memeray.evaluation.metrics import auroc

    if pipeline.settings.teacher.folds == 1 and not pipeline.settings.teacher.soft_labels:
        return
    rows, floor = _fitted_rows(pipeline), probe(pipeline).result["out_of_fold_auroc"]
    area = auroc(rows["label"].to_numpy(), margins(logits_for(rows, soft_labels(pipeline, TRAIN))))
    figures = f"a probe on the student's own encoder: AUROC {area:.3f} against {floor:.3f} on the training rows"
    if area > floor:
        pipeline.say_once(f"The teacher is better than {figures}.")
    else:
        pipeline.say_once(
            f"The teacher is no better than {figures}. Give it a stronger encoder, or skip it with distill.weight=0."
        )


def _fitted_rows(pipeline: Pipeline) -> pd.DataFrame:
    rows = labelled_rows(pipeline)
    return rows[rows["role"] == TRAIN].sort_values("fingerprint")[:_MOST_ROWS].sort_index()


def _frozen(pipeline: Pipeline, role: str) -> tuple[Artifact, Examples]:
    reader = student_reader(pipeline)
    return inputs_for(pipeline, replace(reader, encoder=replace(reader.encoder, top_blocks=0)), role)


def _embeddings(pipeline: Pipeline, role: str, numbers: np.ndarray) -> np.ndarray:
    """Of a dual encoder, the picture's."""
    name = {"dual_encoder": "image", "text": "sentence", "vilt": "features"}[pipeline.settings.student.architecture]
    batches = _frozen(pipeline, role)[1](in_batches(numbers, EMBEDDINGS_AT_ONCE))
    return np.concatenate([[example[name] for example in examples] for examples in batches])
