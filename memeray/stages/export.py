"""Export: a student as ONNX, published only if it scores the validation rows as its source does."""

from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd

from memeray.config.settings import ROLE_KEYS
from memeray.data.roles import TRAIN, VAL
from memeray.data.rows import memes_in
from memeray.data.shards import Shards
from memeray.errors import Refusal, UserError
from memeray.inference.calibration import margins
from memeray.inference.detector import Detector
from memeray.inference.saved import IN_ARTIFACT, SavedModel
from memeray.progress import Report, Update
from memeray.stages.evaluate import rows_to_score, shards_for
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline
from memeray.stages.rows import task_rows
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location

MOST_AUROC_LOST = 0.005
_MOST_FLOAT_CHANGE = 1e-4
_MOST_LABELS_CHANGED = 0.05
_MOST_ROWS = 2000
_SAMPLES = 32


def export(pipeline: Pipeline, model: SavedModel, int8: bool) -> Artifact:
    if model.description.exported:
        raise UserError(f"{model.folder} is an export already. Name the model that it was made from.")
    settings = pipeline.settings
    dataset, shards = ingest(pipeline, settings.data.source), shards_for(pipeline, model)

    def build(job: Job) -> dict[str, Any]:
        from memeray.inference.export import write_export

        source, roles = Detector(model.folder, "float32"), task_rows(pipeline)
        rows = rows_to_score(roles, model)
        rows = rows[rows["role"] == VAL] if (rows["role"] == VAL).any() else rows
        rows = rows.sort_values("fingerprint")[:_MOST_ROWS]
        if rows["label"].nunique() < 2:
            raise UserError("An export is checked on labelled rows of at least two classes. Name some with --data.")
        # Training rows first, so that the check is on others.
        drawn = roles.assign(later=roles["role"] != TRAIN).sort_values(["later", "fingerprint"])[: _SAMPLES * int8]
        samples = list(map(source.preprocess, memes_in(shards.look_up(drawn, ["image", "caption", "ocr"]))))
        with (job.folder / IN_ARTIFACT).staged_folder() as folder:
            write_export(model, folder, samples)
            check = _compare(source, Detector(Location(str(folder))), shards, rows, job.report)
        if problem := _problem(check, int8):
            job.folder.delete()
            raise Refusal(f"The export is refused: on {check['rows']:,} rows, {problem}")
        return {"check": check}

    inputs = {"model": model.fingerprint, "data": shards.fingerprint, "runtime": metadata.version("onnxruntime")}
    spec = Spec("export", 1, {"int8": int8} | settings.pick(*ROLE_KEYS), inputs, {"model": str(model.folder)})
    return pipeline.make(spec, build, [dataset.artifact])


def _compare(
    source: Detector, exported: Detector, shards: Shards, rows: pd.DataFrame, report: Report
) -> dict[str, Any]:
    from memeray.evaluation.metrics import auroc

    labels, pairs = [], []
    for shard, own in rows.groupby("shard"):
        examples = list(map(source.preprocess, memes_in(shards.take(shard, own))))
        labels += own["label"].tolist()
        pairs.append([source.logits(examples), exported.logits(examples)])
        report(Update(len(labels), len(rows)))
    before, after = np.concatenate(pairs, axis=1)
    calibration = source.description.calibration
    changes = np.abs(calibration.probabilities(after) - calibration.probabilities(before))
    return {
        "rows": len(labels),
        "source_auroc": auroc(np.array(labels), margins(before)),
        "auroc": auroc(np.array(labels), margins(after)),
        "mean_change": float(changes.mean()),
        "largest_change": float(changes.max()),
        "labels_changed": int(np.sum(calibration.decisions(after) != calibration.decisions(before))),
    }


def _problem(check: dict[str, Any], int8: bool) -> str | None:
    if check["source_auroc"] - check["auroc"] > MOST_AUROC_LOST:
        fall = f"AUROC falls from {check['source_auroc']:.4f} to {check['auroc']:.4f}, by more than {MOST_AUROC_LOST}."
        return fall + " Export it without --int8." * int8
    # AUROC cannot see every score moving the same way.
    if check["labels_changed"] > _MOST_LABELS_CHANGED * check["rows"]:
        return f"{check['labels_changed']:,} get another label." + " Export it without --int8." * int8
    if not int8 and check["largest_change"] > _MOST_FLOAT_CHANGE:
        return f"a probability moves by {check['largest_change']:.4f}. Use the model as it is."
    return None
