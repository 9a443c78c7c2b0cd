"""Matrix: several models on one another's data, and on any other, each dataset judged on rows that none has seen."""

from functools import reduce
from typing import Any

import pandas as pd

from memeray.config.settings import Data
from memeray.data.roles import HELD_OUT
from memeray.data.rows import KEY
from memeray.errors import UserError
from memeray.inference.saved import SavedModel
from memeray.stages.evaluate import evaluate, scores_of
from memeray.stages.pipeline import Job, Pipeline
from memeray.stages.saved_models import data_for, for_judging, open_model
from memeray.stages.sources import full_name
from memeray.store.artifacts import Artifact, Spec, digest

Cell = Artifact | str
"""An evaluation, or why there can be none."""


def matrix(pipeline: Pipeline, uris: list[str], others: list[Data]) -> Artifact:
    models = {uri: open_model(pipeline, uri) for uri in uris}
    own = {uri: data_for(model, Data()) for uri, (model, _) in models.items()}
    # Given data stands for a model's own of the same name, so that its settings count.
    datasets = {full_name(data.source): data for data in (*own.values(), *others)}
    cells = {source: _column(pipeline, models, data, data in others) for source, data in datasets.items()}

    def build(job: Job) -> dict[str, Any]:
        from memeray.reports.matrix import matrix_files

        figures = [
            {"model": uri, "data": source, "is_its_own": source == own[uri].source} | cell
            for source, column in cells.items()
            for uri, cell in _figures(column).items()
        ]
        job.write_report(matrix_files(figures))
        return {"cells": figures}

    keys = [[source, uri, getattr(cell, "key", cell)] for source in cells for uri, cell in cells[source].items()]
    evaluations = [cell for column in cells.values() for cell in column.values() if isinstance(cell, Artifact)]
    return pipeline.make(Spec("matrix", 1, inputs={"cells": digest(keys)}), build, evaluations)


def _column(
    pipeline: Pipeline, models: dict[str, tuple[SavedModel, str]], data: Data, is_asked_for: bool
) -> dict[str, Cell]:
    """Data that has been moved since a model was trained, or that has other classes, leaves a gap."""
    on_data = pipeline.under(pipeline.settings.model_copy(update={"data": data}))
    column: dict[str, Cell] = {}
    for uri, (model, _) in models.items():
        try:
            column[uri] = evaluate(for_judging(on_data, model, pipeline.settings.name), model)
        except UserError as error:
            column[uri] = str(error)
    if is_asked_for and all(isinstance(cell, str) for cell in column.values()):
        raise UserError(next(iter(column.values())))
    return column


def _figures(column: dict[str, Cell]) -> dict[str, dict[str, Any]]:
    from memeray.evaluation.metrics import describe

    scores = {uri: scores_of(cell).set_index(KEY) for uri, cell in column.items() if isinstance(cell, Artifact)}
    unseen = [own.index[(own["role"] == HELD_OUT) & ~own["seen"]] for own in scores.values()]
    if not unseen or (common := reduce(pd.Index.intersection, unseen)).empty:
        lacking = "It has no held-out row that none of the models has seen."
        return {uri: {"error": lacking if uri in scores else cell} for uri, cell in column.items()}
    return {
        uri: describe(scores[uri].loc[common]) if uri in scores else {"error": cell} for uri, cell in column.items()
    }
