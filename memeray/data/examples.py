"""Prepared model inputs in the store, readable in any order.

Each row is a safetensors document, laid end to end with the others of its shard. An index gives its byte range.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeVar

import numpy as np
import pandas as pd
import safetensors.numpy

from memeray.data.preprocessing import Example
from memeray.data.shards import positions
from memeray.errors import Failure
from memeray.store.location import Location

Feed = Callable[[Sequence[np.ndarray]], Iterable[list[Example]]]
"""Takes batches of row numbers, and gives their examples in the same order."""
Range = tuple[str, int, int]
"""A file's whole path, an offset and a size."""
Sliceable = TypeVar("Sliceable", np.ndarray, list)

EMBEDDINGS_AT_ONCE = 1024
"""A batch of rows that are each a few vectors."""

# From S3, a row smaller than this is read from the node's copy of its whole file.
_WORTH_A_REQUEST = 32 * 2**10


def write_examples(folder: Location, name: str, examples: Iterable[Example]) -> pd.DataFrame:
    """Returns the index of what it wrote, one row an example."""
    entries, offset = [], 0
    with (folder / name).create() as file:
        for example in examples:
            document = safetensors.numpy.save({key: np.ascontiguousarray(value) for key, value in example.items()})
            file.write(document)
            maskable = int(np.sum(example.get("maskable", 0)))
            entries.append({"file": name, "offset": offset, "size": len(document), "maskable": maskable})
            offset += len(document)
    return pd.DataFrame(entries)


def read_documents(ranges: Sequence[Range]) -> list[bytes]:
    def read(place: Range) -> bytes:
        path, offset, size = place
        file = Location(path)
        file = _kept(file) if file.is_remote and size < _WORTH_A_REQUEST else file
        if len(document := file.read_range(offset, size)) < size:
            raise Failure(f"{path} is cut short.")
        return document

    are_requests = any(size >= _WORTH_A_REQUEST for _, _, size in ranges)
    return Location(ranges[0][0]).map(read, ranges) if are_requests else list(map(read, ranges))


@cache
def _kept(file: Location) -> Location:
    return Location(str(file.local()))


def parse_documents(documents: Iterable[bytes]) -> list[Example]:
    return [safetensors.numpy.load(document) for document in documents]


@dataclass(frozen=True)
class Examples:
    """Row number `i` is the `i`-th row of `index`. It is a `Feed` that reads in the calling process."""

    index: pd.DataFrame

    @classmethod
    def of(cls, rows: pd.DataFrame | None, folder: Location) -> "Examples":
        """Without `rows`, all that are stored."""
        index = (folder / "index.parquet").read_table().to_pandas()
        index = index if rows is None else index.iloc[positions(rows, index)].reset_index(drop=True)
        return cls(index.assign(file=f"{folder}/" + index["file"]))

    def __add__(self, later: "Examples") -> "Examples":
        return Examples(pd.concat([self.index, later.index], ignore_index=True))

    @cached_property
    def _ranges(self) -> np.ndarray:
        # Looking a batch up in the table took longer than reading it.
        return self.index[["file", "offset", "size"]].to_numpy(object)

    def ranges(self, numbers: np.ndarray) -> list[Range]:
        return self._ranges[numbers].tolist()

    def __call__(self, batches: Sequence[np.ndarray]) -> Iterator[list[Example]]:
        for numbers in batches:
            yield parse_documents(read_documents(self.ranges(numbers)))


def in_batches(rows: Sliceable, size: int) -> list[Sliceable]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
