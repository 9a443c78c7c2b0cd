"""An ingested dataset: Parquet shards of rows, and an index of them that is small enough for memory."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from memeray.data.files import Files
from memeray.data.pictures import check_picture
from memeray.data.randomness import hash_text
from memeray.data.rows import KEY, SCHEMA, Record
from memeray.data.source import load_memes
from memeray.errors import RowError
from memeray.store.location import Location

INDEX_COLUMNS = [*KEY, "label", "fingerprint"]


def read_rows(files: Files, records: list[Record]) -> tuple[pa.Table, list[dict[str, str]]]:
    """The readable rows, with their pictures checked, and a reason for each of the others."""
    rows, rejects = [], []
    for record, meme in zip(records, load_memes(files, records), strict=True):
        key = {"split": record.split, "id": record.id}
        try:
            if isinstance(meme, RowError):
                raise meme
            check_picture(meme.image)
        except RowError as error:
            rejects.append(key | {"origin": record.origin, "reason": str(error)})
        else:
            rows.append(
                key | vars(meme) | {"label": record.label, "fingerprint": meme.fingerprint, "columns": record.columns}
            )
    return pa.Table.from_pylist(rows, SCHEMA), rejects


@dataclass(frozen=True)
class Shards:
    folder: Location
    fingerprint: str
    """Of the rows' content and labels. Later stages depend on this, so a moved or re-unpacked source reruns none."""
    classes: tuple[str, ...]
    ocr: Location | None = None
    """Holds a file for each shard, whose one column replaces the shard's `ocr`."""

    def index(self) -> pd.DataFrame:
        """`split`, `id`, `label` (missing when unlabelled), `fingerprint` and `shard` of every row."""
        return (self.folder / "index.parquet").read_table().to_pandas()

    def read(self, shard: str, columns: list[str] | None = None) -> pa.Table:
        table = (self.folder / shard).read_table(columns)
        if self.ocr and "ocr" in table.column_names:
            return table.set_column(table.column_names.index("ocr"), "ocr", (self.ocr / shard).read_table()["ocr"])
        return table

    def take(self, shard: str, wanted: pd.DataFrame, columns: list[str] | None = None) -> pa.Table:
        """The `wanted` rows of one shard, in that order."""
        table = self.read(shard, columns and [*KEY, *columns])
        return table.take(positions(wanted, table.select(KEY).to_pandas()))

    def look_up(self, wanted: pd.DataFrame, columns: list[str]) -> pa.Table:
        """These columns of the `wanted` rows, in that order, from whichever shards hold them."""
        index = self.index()
        by_shard = index.iloc[positions(wanted, index)].groupby("shard")
        table = pa.concat_tables(
            [
                SCHEMA.empty_table().select([*KEY, *columns]),
                *(self.take(shard, own, columns) for shard, own in by_shard),
            ]
        )
        return table.take(positions(wanted, table.select(KEY).to_pandas()))


def positions(wanted: pd.DataFrame, among: pd.DataFrame) -> np.ndarray:
    """Where each wanted row stands in `among`. Every join between artifacts goes by key, through here."""
    keys = pd.MultiIndex.from_frame(among[KEY])
    if keys.has_duplicates:
        raise ValueError(f"The row {keys[keys.duplicated()][0]} is stored twice.")
    found = keys.get_indexer(pd.MultiIndex.from_frame(wanted[KEY]))
    if (found < 0).any():
        raise ValueError(f"The row {tuple(wanted[KEY].iloc[np.argmin(found)])} is missing from a stored artifact.")
    return found


def row_hashes(rows: pd.DataFrame) -> np.ndarray:
    return hash_text(rows["split"] + "/" + rows["id"])
