"""Soft labels from an outside model, in the teacher's place."""

import hashlib

import numpy as np
import pandas as pd

from memeray.data.roles import POOL, TRAIN
from memeray.data.soft_label_files import POOL_FILE, read_logits
from memeray.errors import UserError
from memeray.inference.calibration import margins
from memeray.stages.pipeline import Pipeline, once
from memeray.stages.rows import classes_of, rows_of
from memeray.stages.sources import full_name
from memeray.store.location import Location


@once
def imported_labels(pipeline: Pipeline, role: str) -> tuple[pd.DataFrame, np.ndarray, str]:
    """The training rows or the pool's, their logits, and a fingerprint of both."""
    rows, file = rows_of(pipeline, role), _file(pipeline, role)
    rows = rows[rows["role"] == role]
    logits = read_logits(file, rows["id"], len(classes_of(pipeline)))
    content = hashlib.sha256(logits.tobytes() + repr(rows["id"].tolist()).encode())
    return rows, logits, content.hexdigest()[:20]


def checked_auroc(pipeline: Pipeline) -> float:
    """On the training rows."""
    from memeray.evaluation.metrics import auroc

    rows, logits, _ = imported_labels(pipeline, TRAIN)
    if (area := auroc(rows["label"].to_numpy(), margins(logits))) < 0.5:
        raise UserError(
            f"The logits in {_file(pipeline, TRAIN)} do worse than chance on the training rows (AUROC {area:.3f}). "
            f"Check their ids, and that they are in the order {', '.join(classes_of(pipeline))}."
        )
    return area


def _file(pipeline: Pipeline, role: str) -> Location:
    settings = pipeline.settings
    given = Location.parse(settings.teacher.soft_labels or "")
    if given.is_folder():
        return given / (POOL_FILE if role == POOL else "train.jsonl")
    if role == POOL and full_name(settings.distill.unlabelled) != full_name(settings.data.source):
        raise UserError(
            f"Two datasets may share ids, so teacher.soft_labels must be a folder with train.jsonl and {POOL_FILE}."
        )
    return given
