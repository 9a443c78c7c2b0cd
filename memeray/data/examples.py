"""Prepared model inputs in the store, readable in any order.

Each row is a safetensors document, laid end to end with the others of its shard. An index gives its byte range.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import safetensors.numpy

from memeray.data.preprocessing import Example
from memeray.data.shards import positions
from memeray.errors import Failure
from memeray.store.location import Location

Feed = Callable[[Sequence[np.ndarray]], Iterable[list[Example]]]
"""Takes batches of row numbers, and gives their examples in the same order."""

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


def read_documents(folder: Location, ranges: Iterable[tuple[str, int, int]]) -> list[bytes]:
    def read(place: tuple[str, int, int]) -> bytes:
        name, offset, size = place
        file = _kept(folder / name) if folder.is_remote and size < _WORTH_A_REQUEST else folder / name
        if len(document := file.read_range(offset, size)) < size:
            raise Failure(f"{folder / name} is cut short.")
        return document

    places = list(ranges)
    are_requests = any(size >= _WORTH_A_REQUEST for _, _, size in places)
    return folder.map(read, places) if are_requests else list(map(read, places))


@cache
def _kept(file: Location) -> Location:
    return Location(str(file.local()))


def parse_documents(documents: Iterable[bytes]) -> list[Example]:
    return [safetensors.numpy.load(document) for document in documents]


@dataclass(frozen=True)
class Examples:
    """Row number `i` is the `i`-th row of `index`. It is a `Feed` that reads in the calling process."""

    folder: Location
    index: pd.DataFrame

    @classmethod
    def of(cls, rows: pd.DataFrame, folder: Location) -> "Examples":
        index = (folder / "index.parquet").read_table().to_pandas()
        return cls(folder, index.iloc[positions(rows, index)].reset_index(drop=True))

    def ranges(self, numbers: np.ndarray) -> Iterator[tuple[str, int, int]]:
        return self.index.iloc[numbers][["file", "offset", "size"]].itertuples(index=False, name=None)

    def __call__(self, batches: Sequence[np.ndarray]) -> Iterator[list[Example]]:
        for numbers in batches:
            yield parse_documents(read_documents(self.folder, self.ranges(numbers)))


def in_batches(numbers: np.ndarray, size: int) -> list[np.ndarray]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]
