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
from memeray.inference import saved
from memeray.models.hub import fingerprint_files
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location

METRICS = "metrics.json"


def evaluate(pipeline: Pipeline, model: Location, made_by: Artifact | None = None) -> Artifact:
    settings, description = pipeline.settings, saved.Description.read(model)
    dataset = ingest(pipeline, settings.data.source)
    files = sorted(file for file in model.local().rglob("*") if file.is_file())
    spec = Spec(
        "evaluate",
        1,
        settings.pick("precision", "data.holdout"),
        {"data": dataset.shards.fingerprint, "model": fingerprint_files(files)},
        {"model": str(model)} | settings.names("data.source"),
    )

    def build(job: Job) -> dict[str, Any]:
        from memeray.evaluation.metrics import describe

        rows = rows_to_score(assign_roles(dataset.index, settings.data.holdout), model)
        if rows.empty:
            raise UserError(f"{settings.data.source} has no labelled validation or held-out rows to evaluate on.")
        make_work = partial(_Scorer, model, settings.precision, settings.cluster.micro_batch, dataset.shards, rows)
        parts = job.map(make_work, rows.groupby("shard").size().to_dict(), pipeline.resources)
        scored = pd.concat(map(pd.DataFrame, parts.values()))
        logits = np.array(scored["logits"].tolist())[positions(rows, scored)]

        scores = rows[[*KEY, "role", "label"]].assign(probability=description.calibration.probabilities(logits))
        (job.folder / "scores.parquet").write_table(pa.Table.from_pandas(scores, preserve_index=False))
        metrics = {
            role: describe(rows["label"].to_numpy()[own], logits[own], description.calibration)
            | {"copies_of_training_rows": int(rows["trained_on"].to_numpy()[own].sum())}
            for role in (VAL, HELD_OUT)
            if (own := (rows["role"] == role).to_numpy()).any()
        }
        (job.folder / METRICS).write_json(metrics)
        return {"metrics": metrics}

    return pipeline.make(spec, build, [dataset.artifact, *filter(None, [made_by])])


def rows_to_score(rows: pd.DataFrame, model: Location) -> pd.DataFrame:
    seen = (model / saved.SEEN).read_table().to_pandas()
    rows = rows.assign(trained_on=rows["fingerprint"].isin(seen.loc[seen["role"] == TRAIN, "fingerprint"]))
    # A larger `data.holdout` than the model was trained under would call some of its training rows held out.
    was_training_row = (rows["split"] == "train") & rows["trained_on"]
    return rows[(rows["role"] != TRAIN) & ~was_training_row].reset_index(drop=True)


class _Scorer:
    def __init__(self, model: Location, precision: Precision, batch: int, shards: Shards, rows: pd.DataFrame) -> None:
        from memeray.inference.detector import Detector

        self.detector, self.shards, self.rows = Detector(model, precision, batch), shards, rows

    def __call__(self, shard: str) -> dict[str, list[Any]]:
        wanted, table = self.rows.loc[self.rows["shard"] == shard, KEY], self.shards.read(shard)
        memes = memes_in(table.take(positions(wanted, table.select(KEY).to_pandas())))
        logits = self.detector.logits([self.detector.preprocess(meme) for meme in memes])
        return wanted.to_dict("list") | {"logits": logits.tolist()}
