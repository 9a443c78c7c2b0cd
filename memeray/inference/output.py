"""Predictions as a CSV, JSON Lines or Parquet file."""

import csv
import io
import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from pathlib import PurePath
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from memeray.data.files import Files
from memeray.data.rows import Record
from memeray.data.source import load_memes
from memeray.errors import UserError
from memeray.inference.detector import Detector
from memeray.store.location import Location

Batches = Iterable[list[dict[str, Any]]]

SCHEMA = pa.schema(
    {"id": pa.string(), "probability": pa.float64(), "label": pa.string(), "error": pa.string(), "split": pa.string()}
)


def predicted_rows(detector: Detector, files: Files, records: list[Record]) -> list[dict[str, Any]]:
    pairs = zip(records, detector.predict(load_memes(files, records)), strict=True)
    return [
        {"id": record.id, **asdict(own), "error": own.error and f"{record.origin}: {own.error}", "split": record.split}
        for record, own in pairs
    ]


def as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_csv(file: BinaryIO, batches: Batches) -> None:
    with io.TextIOWrapper(file, encoding="utf-8", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(SCHEMA.names)
        writer.writerows([as_text(row[name]) for name in SCHEMA.names] for rows in batches for row in rows)


def _write_json_lines(file: BinaryIO, batches: Batches) -> None:
    file.writelines(json.dumps(row).encode() + b"\n" for rows in batches for row in rows)


def _write_parquet(file: BinaryIO, batches: Batches) -> None:
    with pq.ParquetWriter(file, SCHEMA) as writer:
        for rows in batches:
            writer.write_table(pa.Table.from_pylist(rows, SCHEMA))


_WRITERS = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}


def prepare_file(out: Location, suffixes: Collection[str]) -> str:
    """Returns its suffix. Called first, so that a wrong name costs no scoring."""
    suffix = PurePath(out.path).suffix.lower()
    if suffix not in suffixes or out.is_folder():
        raise UserError(f"Cannot write to {out}. Name a file that ends in {', '.join(suffixes)}.")
    try:
        out.parent.make_folder()
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error}.") from None
    return suffix


def writer_for(out: Location) -> Callable[[Batches], None]:
    """The file appears whole or not at all."""
    write = _WRITERS[prepare_file(out, _WRITERS)]

    def write_whole(batches: Batches) -> None:
        with out.create() as file:
            write(file, batches)

    return write_whole
