"""Which rows fit weights, which choose between models, and which choose nothing."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from memeray.config.settings import Data
from memeray.data.randomness import hash_text
from memeray.data.rows import TEST_SPLITS, VALIDATION_SPLITS
from memeray.errors import UserError

TRAIN, VAL, HELD_OUT = "train", "val", "held_out"
POOL = "pool"
"""Rows without labels, which a student learns from through its teacher."""
NO_LABEL = NO_FOLD = -1

_VALIDATION_SHARE = 0.1


def validation_split(index: pd.DataFrame) -> str | None:
    return _first_labelled(index, VALIDATION_SPLITS, more_than=0)


def _first_labelled(index: pd.DataFrame, splits: tuple[str, ...], more_than: float) -> str | None:
    labelled_share = index["label"].notna().groupby(index["split"]).mean()
    return next((split for split in splits if labelled_share.get(split, 0) > more_than), None)


def assign_roles(index: pd.DataFrame, data: Data) -> pd.DataFrame:
    """The labelled rows that have a role, with a `role` column."""
    rows = index[index["label"].notna()].astype({"label": "int64"})
    # A few stray labels must not make an unlabelled test split the whole held-out set.
    test_split = _first_labelled(index, TEST_SPLITS, more_than=0.5) if data.fold is None else None
    val_split = validation_split(rows)
    role = rows["split"].map({"train": TRAIN, val_split: VAL, test_split: HELD_OUT})
    draws = (HELD_OUT, test_split, data.holdout, data.fold or 0), (VAL, val_split, _VALIDATION_SHARE, 0)
    for lacking, given, share, fold in draws:
        if given is None:
            is_free = (role == TRAIN) & ~rows["fingerprint"].isin(rows.loc[role.isin([VAL, HELD_OUT]), "fingerprint"])
            role.loc[_draw(rows[is_free], share, fold)] = lacking
    return _degraded(rows.assign(role=role).dropna(subset="role"), data).reset_index(drop=True)


def _draw(rows: pd.DataFrame, share: float, fold: int = 0, salt: str = "") -> pd.Index:
    """Each class's rows in the order of their fingerprints: a fixed, stratified draw that keeps copies together."""
    memes = rows.assign(order=hash_text(salt + rows["fingerprint"]) if salt else rows["fingerprint"])
    memes = memes.sort_values(["order", "label"]).drop_duplicates("fingerprint")
    by_class = memes.groupby("label")
    start, end = ((share * edge * by_class["label"].transform("size")).round() for edge in (fold, fold + 1))
    drawn = memes.loc[by_class.cumcount().between(start, end, inclusive="left"), "fingerprint"]
    return rows.index[rows["fingerprint"].isin(drawn)]


def _degraded(rows: pd.DataFrame, data: Data) -> pd.DataFrame:
    """With the training labels that a study hides left out, and those that it spoils changed."""
    if data.label_share < 1:
        rows = rows.drop(_draw(rows[rows["role"] == TRAIN], 1 - data.label_share, salt="hidden"))
    if data.label_noise and (classes := rows["label"].max() + 1) > 1:
        wrong = _draw(rows[rows["role"] == TRAIN], data.label_noise, salt="wrong")
        steps = hash_text(rows.loc[wrong, "fingerprint"]) % np.uint64(classes - 1)
        rows.loc[wrong, "label"] = (rows.loc[wrong, "label"] + 1 + steps.astype(np.int64)) % classes
    return rows


def assign_folds(fingerprints: Sequence[str], is_training: np.ndarray, folds: int) -> np.ndarray:
    """By content, so that copies share a fold. Rows that every member or none is fitted on get NO_FOLD."""
    drawn = (hash_text(fingerprints) % np.uint64(folds)).astype(np.int64)
    return np.where(is_training & (folds > 1), drawn, NO_FOLD)


def kept_from_training(index: pd.DataFrame, data: Data) -> pd.Series:
    """The fingerprints of every validation and test row, whether or not it has a label or a role."""
    rows = assign_roles(index, data)
    return pd.concat([index[index["split"] != "train"], rows[rows["role"] != TRAIN]])["fingerprint"]


def require_every_class(rows: pd.DataFrame, role: str, classes: tuple[str, ...]) -> None:
    if rows.empty:
        raise UserError("The data has no labelled training rows. Check its splits, or set data.label_column.")
    present = set(rows.loc[rows["role"] == role, "label"])
    if missing := [repr(name) for label, name in enumerate(classes) if label not in present]:
        split = "training" if role == TRAIN else "validation"
        raise UserError(f"The data has no {split} row labelled {' or '.join(missing)}. Label more of them.")


def leaks(index: pd.DataFrame) -> dict[str, int]:
    """Counts of rows."""
    copies = index.groupby("fingerprint")
    return {
        "in_several_splits": int((copies["split"].transform("nunique") > 1).sum()),
        "with_conflicting_labels": int((copies["label"].transform("nunique") > 1).sum()),
    }
