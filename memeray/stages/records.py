"""A source's annotations go to the workers through the store, so that the driver never holds them all."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager

from memeray.data.rows import Record
from memeray.data.source import Source
from memeray.errors import UserError
from memeray.store.location import Location

_ROWS_PER_SHARD = 256


@contextmanager
def records_in_shards(source: Source, folder: Location, needs_unique_ids: bool = True) -> Iterator[dict[str, int]]:
    """The rows of each shard, whose names sort in the source's order."""
    rows_by_shard: dict[str, int] = {}
    records = source.records(needs_unique_ids)
    while chunk := list(itertools.islice(records, _ROWS_PER_SHARD)):
        name = f"{len(rows_by_shard):06}"
        (folder / f"records/{name}.json").write_bytes(json.dumps(list(map(vars, chunk))).encode())
        rows_by_shard[name] = len(chunk)
    if not rows_by_shard:
        raise UserError(f"{source.files} has no rows: its annotation files are empty.")
    yield rows_by_shard
    (folder / "records").delete()


def read_records(folder: Location, shard: str) -> list[Record]:
    return [Record(**fields) for fields in (folder / f"records/{shard}.json").read_json()]
