"""Evaluate: a saved model on every validation and held-out row, from the stored pictures and text."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memeray.config.settings import Precision
from memeray.data.roles import HELD_OUT, TRAIN, VAL, assign_roles
from memeray.data.rows import KEY, memes_in
from memeray.data.shards import Shards, positions
from memeray.errors import UserError
from memeray.inference.saved import SavedModel
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location

METRICS = "metrics.json"


def evaluate(pipeline: Pipeline, model: SavedModel, made_by: Artifact | None = None) -> Artifact:
    settings = pipeline.settings
    dataset = ingest(pipeline, settings.data.source)
    spec = Spec(
        "evaluate",
        1,
        settings.pick("precision", "data.holdout"),
        {"data": dataset.shards.fingerprint, "model": model.fingerprint},
        {"model": str(model.folder)} | settings.names("data.source"),
    )

    def build(job: Job) -> dict[str, Any]:
        from memeray.evaluation.metrics import describe, score_table

        rows = rows_to_score(assign_roles(dataset.index, settings.data.holdout), model)
        if rows.empty:
            raise UserError(f"{settings.data.source} has no labelled validation or held-out rows to evaluate on.")
        batch = settings.cluster.micro_batch
        make_work = partial(_Scorer, model.folder, settings.precision, batch, dataset.shards, rows)
        parts = job.map(make_work, rows.groupby("shard").size().to_dict(), pipeline.resources)
        scored = pd.concat(map(pd.DataFrame, parts.values()))
        logits = np.array(scored["logits"].tolist())[positions(rows, scored)]

        table = score_table(rows["label"].to_numpy(), logits, model.description.calibration)
        scores = rows[[*KEY, "role", "fingerprint", "seen"]].join(table)
        (job.folder / "scores.parquet").write_table(pa.Table.from_pandas(scores, preserve_index=False))
        metrics = {
            role: describe(own) | {"copies_of_seen_rows": int(own["seen"].sum())}
            for role in (VAL, HELD_OUT)
            if len(own := scores[scores["role"] == role])
        }
        (job.folder / METRICS).write_json(metrics)
        return {"metrics": metrics}

    return pipeline.make(spec, build, [dataset.artifact, *filter(None, [made_by])])


def scores_of(evaluation: Artifact) -> pd.DataFrame:
    return (evaluation.folder / "scores.parquet").read_table().to_pandas()


def rows_to_score(rows: pd.DataFrame, model: SavedModel) -> pd.DataFrame:
    """With `seen`: the model has met a copy of the row, other than a validation row as a validation row."""
    seen = model.seen()
    fitted_on = rows["fingerprint"].isin(seen.loc[seen["role"] != VAL, "fingerprint"])
    rows = rows.assign(seen=fitted_on | ((rows["role"] == HELD_OUT) & rows["fingerprint"].isin(seen["fingerprint"])))
    # A larger `data.holdout` than the model was trained under would call some of its training rows held out.
    was_training_row = (rows["split"] == "train") & rows["seen"]
    return rows[(rows["role"] != TRAIN) & ~was_training_row].reset_index(drop=True)


class _Scorer:
    def __init__(self, model: Location, precision: Precision, batch: int, shards: Shards, rows: pd.DataFrame) -> None:
        from memeray.inference.detector import Detector

        self.detector, self.shards, self.rows = Detector(model, precision, batch), shards, rows

    def __call__(self, shard: str) -> dict[str, list[Any]]:
        wanted = self.rows.loc[self.rows["shard"] == shard, KEY]
        memes = memes_in(self.shards.take(shard, wanted))
        logits = self.detector.logits([self.detector.preprocess(meme) for meme in memes])
        return wanted.to_dict("list") | {"logits": logits.tolist()}
