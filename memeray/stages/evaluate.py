"""Evaluate: a saved model on every validation and held-out row, from the stored pictures and text."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memeray.config.settings import ROLE_KEYS, Precision
from memeray.data.labels import plain_label
from memeray.data.roles import HELD_OUT, TRAIN, VAL
from memeray.data.rows import KEY
from memeray.data.shards import Shards, positions
from memeray.errors import UserError
from memeray.inference.saved import BACKBONE, SavedModel
from memeray.runtime.batch import Work
from memeray.stages.decoding import Decoded, Decoder
from memeray.stages.ingest import ingest
from memeray.stages.ocr import shards_with_ocr
from memeray.stages.pipeline import Job, Pipeline
from memeray.stages.rows import task_rows
from memeray.stages.sharing import require_shared
from memeray.stages.sources import ocr_rule
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location

METRICS = "metrics.json"


def evaluate(pipeline: Pipeline, model: SavedModel, made_by: Artifact | None = None) -> Artifact:
    settings = pipeline.settings
    dataset, shards = ingest(pipeline, settings.data.source), shards_for(pipeline, model)
    spec = Spec(
        "evaluate",
        2,
        settings.pick("precision", *ROLE_KEYS),
        {"data": shards.fingerprint, "model": model.fingerprint},
        {"model": str(model.folder)} | settings.names("data.source"),
    )

    def build(job: Job) -> dict[str, Any]:
        from memeray.evaluation.metrics import describe, score_table

        rows = rows_to_score(task_rows(pipeline), model)
        if rows.empty:
            raise UserError(f"{settings.data.source} has no labelled validation or held-out rows to evaluate on.")
        logits = logits_of(job, model, shards, rows, settings.precision)
        table = score_table(rows["label"].to_numpy(), logits, model.description.calibration)
        scores = rows[[*KEY, "role", "fingerprint", "seen"]].join(table)
        (job.folder / "scores.parquet").write_table(pa.Table.from_pandas(scores, preserve_index=False))
        metrics: dict[str, dict[str, Any]] = {}
        for role in (VAL, HELD_OUT):
            if len(own := scores[scores["role"] == role]):
                metrics[role] = describe(own) | {"copies_of_seen_rows": int(own["seen"].sum())}
                if own["seen"].any() and not own["seen"].all():
                    metrics[role]["without_copies"] = describe(own[~own["seen"]])
        (job.folder / METRICS).write_json(metrics)
        return {"metrics": metrics}

    return pipeline.make(spec, build, [dataset.artifact, *filter(None, [made_by])])


def logits_of(job: Job, model: SavedModel, shards: Shards, rows: pd.DataFrame, precision: Precision) -> np.ndarray:
    """[rows, classes], from the stored pictures and text."""
    require_shared([model.folder])
    encoder, folder = model.description.encoder, model.folder
    work = Work(
        partial(_Scorer, folder, precision, job.cluster.micro_batch),
        has_model=True,
        make_decoder=partial(Decoder, shards, rows[KEY], encoder, lambda: folder.local() / BACKBONE),
    )
    scored = pd.concat(map(pd.DataFrame, job.map(work, rows.groupby("shard").size().to_dict()).values()))
    return np.array(scored["logits"].tolist())[positions(rows, scored)]


def shards_for(pipeline: Pipeline, model: SavedModel) -> Shards:
    """The data as the model reads it."""
    uri = pipeline.settings.data.source
    needs_pictures = model.description.encoder.architecture != "text" or model.description.ocr
    if needs_pictures and not pipeline.settings.data.reads_pictures:
        raise UserError(f"The model in {model.folder} reads pictures, which these settings leave out.")
    _require_its_classes(model, ingest(pipeline, uri).shards.classes)
    return shards_with_ocr(pipeline, uri, ocr_rule(pipeline, uri, model_reads=bool(model.description.ocr)))


def _require_its_classes(model: SavedModel, classes: tuple[str, ...]) -> None:
    """Any two are harmless and harmful, whatever their names."""
    own = model.description.classes
    if len(own) == 2 < len(classes):
        raise UserError(
            f"The model has two classes, and the data {len(classes)}. Say which are harmful: data.positive."
        )
    if len(own) > 2 and list(map(plain_label, own)) != list(map(plain_label, classes)):
        raise UserError(f"The model's classes are {', '.join(own)}, but the data's are {', '.join(classes)}.")


def scores_of(evaluation: Artifact) -> pd.DataFrame:
    return (evaluation.folder / "scores.parquet").read_table().to_pandas()


def rows_to_score(rows: pd.DataFrame, model: SavedModel) -> pd.DataFrame:
    """With `seen`: the model has met a copy of the row, other than a validation row as a validation row."""
    seen = model.seen()
    if (rows["split"] == "train").all():
        # Data without splits may be a test set, so every row that the model has not met counts.
        is_val = rows["fingerprint"].isin(seen.loc[seen["role"] == VAL, "fingerprint"])
        rows = rows.assign(role=np.where(is_val, VAL, HELD_OUT))
    fitted_on = rows["fingerprint"].isin(model.fitted_on())
    rows = rows.assign(seen=fitted_on | ((rows["role"] == HELD_OUT) & rows["fingerprint"].isin(seen["fingerprint"])))
    # A larger `data.holdout` than the model was trained under would call some of its training rows held out.
    was_training_row = (rows["split"] == "train") & rows["seen"]
    return rows[(rows["role"] != TRAIN) & ~was_training_row].reset_index(drop=True)


class _Scorer:
    def __init__(self, model: Location, precision: Precision, batch: int) -> None:
        from memeray.inference.detector import Detector

        self.detector = Detector(model, precision, batch)

    def __call__(self, shard: str, decoded: Decoded) -> dict[str, list[Any]]:
        keys, examples = decoded
        return keys | {"logits": self.detector.logits(examples).tolist()}
