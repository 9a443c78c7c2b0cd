"""Calibrate: the same weights, with their probabilities and threshold fitted to another platform's labels."""

import shutil
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from memeray.config.settings import ROLE_KEYS
from memeray.data.roles import HELD_OUT, VAL
from memeray.errors import UserError
from memeray.inference import saved
from memeray.inference.saved import SavedModel
from memeray.reports.model_card import write_card
from memeray.stages.evaluate import logits_of, shards_for
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline
from memeray.stages.rows import task_rows
from memeray.stages.sources import full_names
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location

_FEWEST_IN_A_CLASS = 10


def calibrate(pipeline: Pipeline, model: SavedModel, precision: float | None, rate: float | None) -> Artifact:
    """For a wanted precision, or false-positive rate, or else the best F1."""
    settings, is_binary = pipeline.settings, len(model.description.classes) == 2
    if (precision or rate) and not is_binary:
        raise UserError("A model of more than two classes has no threshold. Calibrate it without an aim.")
    dataset, shards = ingest(pipeline, settings.data.source), shards_for(pipeline, model)

    def build(job: Job) -> dict[str, Any]:
        from memeray.evaluation.calibrate import fit_calibration
        from memeray.evaluation.thresholds import Aim, rates, threshold_for

        rows = _rows(pipeline, model)
        labels, logits = rows["label"].to_numpy(), logits_of(job, model, shards, rows, settings.precision)
        fitted = fit_calibration(labels, logits)
        if precision or rate:
            fitted = replace(
                fitted, threshold=threshold_for(Aim(precision, rate), labels, fitted.probabilities(logits))
            )
        result: dict[str, Any] = {"rows": len(rows)}
        if is_binary:
            result |= {"threshold": fitted.threshold, "rates": rates(labels, fitted.decisions(logits))}
        out = job.folder / saved.IN_ARTIFACT
        _copy(model, out, rows)
        replace(model.description, calibration=fitted).write(out)
        data = settings.data.model_dump(mode="json") | full_names(settings.data)
        card = model.card() | {"calibration": result | {"data": data}}
        write_card(out, card | {"settings": card["settings"] | {"name": settings.name}})
        return result

    aim = {"min_precision": precision, "max_false_positive_rate": rate} | settings.pick("precision", "name", *ROLE_KEYS)
    names = {"model": str(model.folder)} | settings.names("data.source")
    spec = Spec("calibrate", 1, aim, {"data": shards.fingerprint, "model": model.fingerprint}, names)
    return pipeline.make(spec, build, [dataset.artifact])


def _rows(pipeline: Pipeline, model: SavedModel) -> pd.DataFrame:
    """One copy of each labelled meme that is not held out, and that the model's weights were not fitted on."""
    rows, source = task_rows(pipeline), pipeline.settings.data.source
    barred = pd.concat([model.fitted_on(), rows.loc[rows["role"] == HELD_OUT, "fingerprint"]])
    rows = rows[~rows["fingerprint"].isin(barred)].drop_duplicates(["fingerprint", "label"]).reset_index(drop=True)
    for label, name in enumerate(model.description.classes):
        if (count := (rows["label"] == label).sum()) < _FEWEST_IN_A_CLASS:
            raise UserError(
                f"Calibration needs {_FEWEST_IN_A_CLASS} labelled rows of each class that are not held out and "
                f"that the model was not trained on. {source} has {count} of {name!r}."
            )
    return rows


def _copy(model: SavedModel, out: Location, rows: pd.DataFrame) -> None:
    with out.staged_folder() as folder:
        shutil.copytree(model.folder.local(), folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    seen = pd.concat([model.seen(), rows[["fingerprint"]].assign(role=VAL)])
    (out / saved.SEEN).write_table(pa.Table.from_pandas(seen, preserve_index=False))
