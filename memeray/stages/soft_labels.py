"""Soft labels: the teacher's raw logits for the rows of a role, and the paper's export of them."""

import json
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memeray.data.roles import HELD_OUT, POOL, TRAIN, VAL, assign_folds
from memeray.data.rows import KEY
from memeray.data.shards import positions
from memeray.data.soft_label_files import POOL_FILE
from memeray.evaluation.coverage import coverage_table
from memeray.models.gate import confidence
from memeray.runtime.batch import Work
from memeray.stages.imported_labels import checked_auroc, imported_labels
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.stages.rows import rows_of, source_of
from memeray.stages.teacher import Embeddings, teacher, teacher_embeddings
from memeray.store.artifacts import Artifact, Spec, by_stage, digest
from memeray.store.location import Location

_LOGITS = "logits.parquet"
_STAGES = {TRAIN: "soft-labels", POOL: "pool-labels", HELD_OUT: "teacher-scores"}


@once
def soft_labels(pipeline: Pipeline, role: str) -> Artifact:
    """For `rows_of(role)`."""
    if pipeline.settings.teacher.soft_labels:
        return _imported(pipeline, role)
    fitted, (upstream, embeddings) = teacher(pipeline), teacher_embeddings(pipeline, role)

    def build(job: Job) -> dict[str, Any]:
        rows_by_shard = embeddings.rows.groupby("shard").size().to_dict()
        parts = job.map(Work(partial(_Scorer, fitted.folder, embeddings), has_model=True), rows_by_shard)
        table = pa.concat_tables(map(pa.table, parts.values()))
        (job.folder / _LOGITS).write_table(table)
        return {"rows": len(table), "members": fitted.result["members"]}

    inputs = {stage: artifact.key for stage, artifact in by_stage([fitted, *upstream]).items()}
    rows = {"rows": digest(embeddings.rows["id"].tolist())}
    return pipeline.make(Spec(_STAGES[role], 2, inputs=inputs | rows), build, [fitted])


def _imported(pipeline: Pipeline, role: str) -> Artifact:
    rows, logits, content = imported_labels(pipeline, role)
    members = {"imported": {"training_auroc": checked_auroc(pipeline)}}

    def build(job: Job) -> dict[str, Any]:
        write_logits(job.folder, rows, logits.tolist())
        return {"rows": len(rows), "members": members}

    inputs = {"imported": content, "data": ingest(pipeline, source_of(pipeline, role)).shards.fingerprint}
    return pipeline.make(Spec(_STAGES[role], 2, members, inputs, pipeline.settings.names("teacher.soft_labels")), build)


def write_logits(folder: Location, rows: pd.DataFrame, logits: list[list[float]]) -> None:
    (folder / _LOGITS).write_table(pa.table(rows[KEY].to_dict("list") | {"logits": logits}))


def logits_for(rows: pd.DataFrame, labels: Artifact) -> np.ndarray:
    """[rows, classes]."""
    stored = (labels.folder / _LOGITS).read_table().to_pandas()
    return np.stack(stored["logits"])[positions(rows, stored)].astype(np.float32)


def taught_roles(pipeline: Pipeline) -> list[str]:
    return [TRAIN, POOL] if pipeline.settings.distill.unlabelled else [TRAIN]


@once
def export_soft_labels(pipeline: Pipeline) -> Artifact:
    """Apart from the logits, because confidence depends on T and they do not."""
    labels = {role: soft_labels(pipeline, role) for role in taught_roles(pipeline)}
    temperature = pipeline.settings.distill.temperature

    def build(job: Job) -> dict[str, Any]:
        tables = {}
        for split, (role, rows) in _files(pipeline).items():
            logits = logits_for(rows, labels[role])
            with (job.folder / f"{split}.jsonl").create() as file:
                for row in zip(rows["id"], logits.tolist(), confidence(logits, temperature).tolist(), strict=True):
                    file.write(json.dumps(dict(zip(("id", "logits", "confidence"), row, strict=True))).encode() + b"\n")
            tables[split] = coverage_table(rows["label"].to_numpy(), logits, temperature)
        flat = pd.DataFrame({"split": split} | entry for split, table in tables.items() for entry in table)
        (job.folder / "coverage.csv").write_bytes(flat.to_csv(index=False).encode())
        return {"coverage": {split: {str(entry.pop("tau")): entry for entry in tables[split]} for split in tables}}

    inputs = {own.spec.stage: own.key for own in labels.values()}
    return pipeline.make(Spec("soft-labels-export", 1, {"temperature": temperature}, inputs), build, [*labels.values()])


def _files(pipeline: Pipeline) -> dict[str, tuple[str, pd.DataFrame]]:
    """By name: whose soft labels it takes, and its rows."""
    rows = rows_of(pipeline, TRAIN)
    val = rows[rows["role"] == VAL]
    files = {"train": (TRAIN, rows[rows["role"] == TRAIN])}
    if not pipeline.settings.teacher.soft_labels:
        files[val["split"].replace("train", VAL).iloc[0]] = TRAIN, val
    if POOL in taught_roles(pipeline):
        files[POOL_FILE.removesuffix(".jsonl")] = POOL, rows_of(pipeline, POOL)
    return files


class _Scorer:
    def __init__(self, folder: Location, embeddings: Embeddings) -> None:
        from memeray.models.compute import Compute
        from memeray.models.teacher import Teacher

        self.teacher = Teacher.load(folder).to(Compute.find("float32").device)
        self.embeddings, rows = embeddings, embeddings.rows
        self.folds = assign_folds(rows["fingerprint"], (rows["role"] == TRAIN).to_numpy(), self.teacher.shape.folds)
        self.numbers = rows.groupby("shard").indices

    def __call__(self, shard: str) -> dict[str, list[Any]]:
        numbers = self.numbers[shard]
        (examples,) = self.embeddings([numbers])
        logits = self.teacher.combine(self.teacher.member_logits(examples, self.folds[numbers]))
        return self.embeddings.rows.iloc[numbers][KEY].to_dict("list") | {"logits": logits.tolist()}
