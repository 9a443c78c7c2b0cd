"""Which rows each stage may read. Whatever keeps validation and test rows out of training is here."""

from typing import Any

import pandas as pd

from memeray.config.settings import ROLE_KEYS
from memeray.data.roles import (
    HELD_OUT,
    NO_LABEL,
    POOL,
    TRAIN,
    VAL,
    assign_roles,
    kept_from_training,
    require_every_class,
)
from memeray.errors import UserError
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Pipeline, once
from memeray.stages.saved_models import starting_model

_FEWEST_HELD_OUT = 5


def rows_of(pipeline: Pipeline, role: str) -> pd.DataFrame:
    """The training rows come with the validation rows."""
    return {TRAIN: labelled_rows, POOL: pool_rows, HELD_OUT: held_out_rows}[role](pipeline)


def source_of(pipeline: Pipeline, role: str) -> str | None:
    return pipeline.settings.distill.unlabelled if role == POOL else pipeline.settings.data.source


def classes_of(pipeline: Pipeline) -> tuple[str, ...]:
    return ingest(pipeline, pipeline.settings.data.source).shards.classes


def role_settings(pipeline: Pipeline) -> dict[str, Any]:
    """For a key: what decides the `labelled_rows`, beside the data."""
    start = starting_model(pipeline)
    return pipeline.settings.pick(*ROLE_KEYS) | ({"earlier_task": start.fingerprint} if start else {})


@once
def task_rows(pipeline: Pipeline) -> pd.DataFrame:
    """Every row of the task's data that has a role."""
    return assign_roles(ingest(pipeline, pipeline.settings.data.source).index, pipeline.settings.data)


@once
def labelled_rows(pipeline: Pipeline) -> pd.DataFrame:
    """The training and validation rows."""
    rows = task_rows(pipeline)
    if start := starting_model(pipeline):
        rows = rows[(rows["role"] != VAL) | ~rows["fingerprint"].isin(start.fitted_on())]
    for role in (TRAIN, VAL):
        require_every_class(rows, role, classes_of(pipeline))
    return rows[rows["role"].isin([TRAIN, VAL])].reset_index(drop=True)


@once
def held_out_rows(pipeline: Pipeline) -> pd.DataFrame:
    """One copy of each held-out meme that no student of these settings can have seen."""
    rows, seen = task_rows(pipeline), labelled_rows(pipeline)["fingerprint"]
    if start := starting_model(pipeline):
        seen = pd.concat([seen, start.seen()["fingerprint"]])
    rows = rows[(rows["role"] == HELD_OUT) & ~rows["fingerprint"].isin(seen)]
    rows = rows.drop_duplicates(["fingerprint", "label"]).reset_index(drop=True)
    if min((rows["label"] == label).sum() for label in range(len(classes_of(pipeline)))) < _FEWEST_HELD_OUT:
        raise UserError(
            f"A verdict needs {_FEWEST_HELD_OUT} unseen held-out memes of each class, and the data has "
            f"{len(rows)} in all. Label more of its test split or, if it has none, raise data.holdout."
        )
    return rows


@once
def corpus_rows(pipeline: Pipeline, uri: str | None) -> pd.DataFrame:
    """The training split, labelled or not, less the task's validation and test memes and their copies."""
    data, index = pipeline.settings.data, ingest(pipeline, uri).index
    corpus = index[index["split"] == "train"]
    if data.source:
        corpus = corpus[~corpus["fingerprint"].isin(kept_from_training(ingest(pipeline, data.source).index, data))]
    if corpus.empty:
        raise UserError(f"{uri} has no training rows, but for copies of validation and test rows. Name other data.")
    return corpus


@once
def pool_rows(pipeline: Pipeline) -> pd.DataFrame:
    """One copy of each meme of that corpus for which the task has no label."""
    uri = source_of(pipeline, POOL)
    corpus = corpus_rows(pipeline, uri).drop_duplicates("fingerprint")
    pool = corpus[~corpus["fingerprint"].isin(labelled_rows(pipeline)["fingerprint"])]
    if pool.empty:
        raise UserError(f"Every training row of {uri} is labelled in the task. Name other data in distill.unlabelled.")
    return pool.assign(label=NO_LABEL, role=POOL).reset_index(drop=True)
