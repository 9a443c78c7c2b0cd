"""Groups of rows, by the data's own columns, on which a model is judged apart."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from memeray.data.shards import Shards
from memeray.errors import UserError

_FEW_VALUES = 20
_MOST_VALUES = 200
_LENGTH = "text_length"
_LENGTH_BOUNDS = {"0 to 9 words": 9, "10 to 24 words": 24, "25 words or more": np.inf}


def slice_columns(shards: Shards, rows: pd.DataFrame, wanted: Sequence[str] | None) -> pd.DataFrame:
    """A column for each way to slice `rows`. With none `wanted`, every column that makes a few groups."""
    table = shards.look_up(rows, ["caption", "ocr", "columns"])
    columns = pd.DataFrame(map(dict, table["columns"].to_pylist()), index=rows.index).fillna("(none)")
    if _LENGTH not in columns:
        texts = zip(table["caption"].to_pylist(), table["ocr"].to_pylist(), strict=True)
        words = [len(caption.split()) + len(ocr.split()) for caption, ocr in texts]
        columns[_LENGTH] = np.array(list(_LENGTH_BOUNDS))[np.searchsorted(list(_LENGTH_BOUNDS.values()), words)]
    if wanted is None:
        return columns.loc[:, columns.nunique().between(2, min(_FEW_VALUES, len(rows) // 2))]
    for name in wanted:
        if name not in columns:
            raise UserError(f"report.slices names {name!r}, but these rows' columns are: {', '.join(columns)}.")
        if columns[name].nunique() > _MOST_VALUES:
            raise UserError(
                f"report.slices names {name!r}, which has more than {_MOST_VALUES} values. Group them first."
            )
    return columns[list(dict.fromkeys(wanted))]


def slices(columns: pd.DataFrame) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each slice's column, value and row positions."""
    for name in columns:
        for value, own in sorted(columns.groupby(name).indices.items()):
            yield name, value, own
