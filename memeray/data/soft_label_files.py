"""Soft labels as the paper's JSON Lines, which any model can write."""

from typing import Any

import numpy as np
import pandas as pd

from memeray.data.files import Folder
from memeray.data.layouts import required_field, text_field
from memeray.data.source import reading_annotations
from memeray.data.tables import Entry, json_lines
from memeray.errors import RowError, UserError
from memeray.store.location import Location

POOL_FILE = "unlabelled.jsonl"
_LARGEST_LOGIT = 1e4
_ENOUGH_TO_TELL = 20


def read_logits(file: Location, ids: pd.Series, classes: int) -> np.ndarray:
    """[ids, classes]. Lines of other splits than `train`, and of other ids, are passed over."""
    if not file.is_file():
        raise UserError(f"teacher.soft_labels needs the file {file}, which is not there.")
    found: dict[str, list[float]] = {}
    with reading_annotations(file):
        for origin, entry in json_lines(Folder(file.parent), file.name):
            try:
                if isinstance(entry, RowError):
                    raise entry
                if text_field(entry, "split").strip().lower() not in ("", "train"):
                    continue
                name = required_field(entry, "id")
                if found.setdefault(name, logits := _logits(entry, classes)) != logits:
                    raise RowError("an earlier line has this id with other logits; give each line its `split`")
            except RowError as error:
                raise UserError(f"{origin}: {error}.") from None
    if missing := [name for name in ids if name not in found]:
        raise UserError(
            f"{file} has no logits for {len(missing):,} of {len(ids):,} rows, such as the id {missing[0]!r}. "
            + (f"Its first id is {next(iter(found))!r}. " if found else "")
            + "`memeray predict` writes each row's id."
        )
    logits_by_row = np.array([found[name] for name in ids], dtype=np.float32)
    if len(ids) >= _ENOUGH_TO_TELL and _are_probabilities(logits_by_row):
        raise UserError(
            f"The `logits` in {file} look like probabilities, or one class's logarithm. "
            "Give log(p / (1 - p)), or the logarithm of every class's probability."
        )
    return logits_by_row


def _logits(entry: Entry, classes: int) -> list[float]:
    given = entry.get("logits")
    values: list[Any] = given if isinstance(given, list) else [given]
    # Eq. 4 has one logit, the harmful class's.
    values = [0, *values] if classes == 2 and len(values) == 1 else values
    if len(values) != classes or not all(type(own) in (int, float) and abs(own) <= _LARGEST_LOGIT for own in values):
        raise RowError(f"`logits` must be {classes} numbers, one for each class, none beyond ±{_LARGEST_LOGIT:,.0f}")
    return values


def _are_probabilities(logits: np.ndarray) -> bool:
    """They rank the rows as logits do, so no AUROC would show it."""
    is_one_logarithm = not logits[:, 0].any() and logits.max() <= 0
    return bool(is_one_logarithm or (logits.min() >= 0 and logits.max() <= 1))
