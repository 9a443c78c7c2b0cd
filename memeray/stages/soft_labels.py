"""Soft labels: the teacher's raw logits for the training and validation rows, and the paper's export of them."""

import json
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memeray.data.roles import TRAIN, VAL
from memeray.data.rows import KEY
from memeray.data.shards import positions
from memeray.evaluation.coverage import coverage_table
from memeray.models.gate import confidence
from memeray.runtime.batch import Work
from memeray.stages.ingest import labelled_rows
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.stages.teacher import Embeddings, teacher, teacher_embeddings
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location

_LOGITS = "logits.parquet"


@once
def soft_labels(pipeline: Pipeline) -> Artifact:
    fitted = teacher(pipeline)

    def build(job: Job) -> dict[str, Any]:
        embeddings = teacher_embeddings(pipeline)
        rows_by_shard = embeddings.rows.groupby("shard").size().to_dict()
        parts = job.map(Work(partial(_Scorer, fitted.folder, embeddings), has_model=True), rows_by_shard)
        table = pa.concat_tables(map(pa.table, parts.values()))
        (job.folder / _LOGITS).write_table(table)
        return {"rows": len(table)}

    return pipeline.make(Spec("soft-labels", 1, inputs={"teacher": fitted.key}), build, [fitted])


def logits_for(rows: pd.DataFrame, labels: Artifact) -> np.ndarray:
    """[rows, classes]."""
    stored = (labels.folder / _LOGITS).read_table().to_pandas()
    return np.stack(stored["logits"])[positions(rows, stored)].astype(np.float32)


@once
def export_soft_labels(pipeline: Pipeline) -> Artifact:
    """Apart from the logits, because confidence depends on T and they do not."""
    labels, temperature = soft_labels(pipeline), pipeline.settings.distill.temperature

    def build(job: Job) -> dict[str, Any]:
        tables, every = {}, labelled_rows(pipeline)[1]
        is_drawn = (every["split"] == "train") & (every["role"] == VAL)
        for split, rows in every.groupby(every["split"].mask(is_drawn, VAL), sort=False):
            logits = logits_for(rows, labels)
            with (job.folder / f"{split}.jsonl").create() as file:
                for row in zip(rows["id"], logits.tolist(), confidence(logits, temperature).tolist(), strict=True):
                    file.write(json.dumps(dict(zip(("id", "logits", "confidence"), row, strict=True))).encode() + b"\n")
            tables[split] = coverage_table(rows["label"].to_numpy(), logits, temperature)
        flat = pd.DataFrame({"split": split} | entry for split, table in tables.items() for entry in table)
        (job.folder / "coverage.csv").write_bytes(flat.to_csv(index=False).encode())
        return {"coverage": {split: {str(entry.pop("tau")): entry for entry in tables[split]} for split in tables}}

    spec = Spec("soft-labels-export", 1, {"temperature": temperature}, {"soft_labels": labels.key})
    return pipeline.make(spec, build, [labels])


class _Scorer:
    def __init__(self, folder: Location, embeddings: Embeddings) -> None:
        from memeray.models.compute import Compute
        from memeray.models.teacher import Teacher, assign_folds

        self.teacher = Teacher.load(folder).to(Compute.find("float32").device)
        self.embeddings, rows = embeddings, embeddings.rows
        self.folds = assign_folds(rows["fingerprint"], (rows["role"] == TRAIN).to_numpy(), self.teacher.shape.folds)
        self.numbers = rows.groupby("shard").indices

    def __call__(self, shard: str) -> dict[str, list[Any]]:
        numbers = self.numbers[shard]
        (examples,) = self.embeddings([numbers])
        logits = self.teacher.combine(self.teacher.member_logits(examples, self.folds[numbers]))
        return self.embeddings.rows.iloc[numbers][KEY].to_dict("list") | {"logits": logits.tolist()}
