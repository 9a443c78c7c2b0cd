"""Which rows fit weights, which choose between models, and which choose nothing."""

import pandas as pd

from memeray.data.rows import TEST_SPLITS, VALIDATION_SPLITS
from memeray.errors import UserError

TRAIN, VAL, HELD_OUT = "train", "val", "held_out"

_VALIDATION_SHARE = 0.1


def validation_split(index: pd.DataFrame) -> str | None:
    return _first_labelled(index, VALIDATION_SPLITS, more_than=0)


def _first_labelled(index: pd.DataFrame, splits: tuple[str, ...], more_than: float) -> str | None:
    labelled_share = index["label"].notna().groupby(index["split"]).mean()
    return next((split for split in splits if labelled_share.get(split, 0) > more_than), None)


def assign_roles(index: pd.DataFrame, holdout: float) -> pd.DataFrame:
    """The labelled rows that have a role, with a `role` column."""
    rows = index[index["label"].notna()].astype({"label": "int64"})
    # A few stray labels must not make an unlabelled test split the whole held-out set.
    test_split = _first_labelled(index, TEST_SPLITS, more_than=0.5)
    val_split = validation_split(rows)
    role = rows["split"].map({"train": TRAIN, val_split: VAL, test_split: HELD_OUT})
    for lacking, given, share in ((HELD_OUT, test_split, holdout), (VAL, val_split, _VALIDATION_SHARE)):
        if given is None:
            drawn = _drawn_fingerprints(rows[role == TRAIN], rows[role.isin([VAL, HELD_OUT])], share)
            role = role.mask((role == TRAIN) & rows["fingerprint"].isin(drawn), lacking)
    return rows.assign(role=role).dropna(subset="role").reset_index(drop=True)


def _drawn_fingerprints(train: pd.DataFrame, others: pd.DataFrame, share: float) -> pd.Series:
    """The lowest fingerprints of each class: a fixed, stratified draw that keeps copies together."""
    candidates = train[~train["fingerprint"].isin(others["fingerprint"])]
    memes = candidates.sort_values(["fingerprint", "label"]).drop_duplicates("fingerprint")
    by_class = memes.groupby("label")
    return memes.loc[by_class.cumcount() < (share * by_class["label"].transform("size")).round(), "fingerprint"]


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
