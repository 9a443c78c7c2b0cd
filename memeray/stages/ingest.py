"""Ingest: a dataset as the user has it, to checked Parquet shards."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd
import pyarrow as pa

from memeray.data.files import Files, Folder
from memeray.data.roles import leaks
from memeray.data.rows import SCHEMA
from memeray.data.shards import INDEX_COLUMNS, Shards, read_rows
from memeray.data.source import Source
from memeray.errors import UserError
from memeray.runtime.batch import Work
from memeray.stages.pipeline import Job, Pipeline, once_for_the_data
from memeray.stages.records import read_records, records_in_shards
from memeray.stages.sources import find_source
from memeray.store.artifacts import Artifact, Spec, digest
from memeray.store.location import Location

_MOST_REJECTED = 0.02
_MOST_KINDS = 10
_REJECTS = "rejects.jsonl"


@dataclass(frozen=True)
class Dataset:
    artifact: Artifact

    @property
    def shards(self) -> Shards:
        result = self.artifact.result
        return Shards(self.artifact.folder, result["fingerprint"], tuple(result["classes"]))

    @cached_property
    def index(self) -> pd.DataFrame:
        return self.shards.index()


@once_for_the_data
def ingest(pipeline: Pipeline, uri: str | None) -> Dataset:
    source = find_source(pipeline, uri)
    spec = Spec("ingest", 2, {"layout": source.layout}, {"source": source.fingerprint()}, {"data.source": uri})
    artifact = pipeline.make(spec, partial(_build, source))
    for name, labels in source.notes.get("labels", {}).items():
        # A misspelt label counts as harmless, and should not do so unseen.
        if len(labels) > 1:
            pipeline.say_once(f"ingest: the class {name!r} holds the labels {', '.join(map(repr, labels))}")
    if len(source.classes) > 2:
        pipeline.say_once(f"ingest: there are {len(source.classes)} classes: {', '.join(map(repr, source.classes))}")
    if rejected := artifact.result["rejected"]:
        pipeline.say_once(f"ingest: {rejected:,} unreadable rows were left out; see {artifact.folder / _REJECTS}")
    return Dataset(artifact)


def _build(source: Source, job: Job) -> dict[str, Any]:
    work = partial(_write_shard, source.files, job.folder)
    # S3's client is mostly Python, and a zip has one handle.
    is_on_disk = isinstance(source.files, Folder) and not (source.files.location.is_remote or job.folder.is_remote)
    with records_in_shards(source, job.folder) as rows_by_shard:
        parts = job.map(Work(lambda: work, suits_threads=is_on_disk), rows_by_shard, _shard_file)
    rejects = [reject for part in parts.values() for reject in part["rejects"]]
    (job.folder / _REJECTS).write_bytes(b"".join(json.dumps(reject).encode() + b"\n" for reject in rejects))
    _check_rejects(rejects, sum(rows_by_shard.values()), job.folder)

    schema = pa.schema([*map(SCHEMA.field, INDEX_COLUMNS), ("shard", pa.string())])
    index = pa.concat_tables(pa.table(part.pop("index"), schema) for part in parts.values())
    (job.folder / "index.parquet").write_table(index)
    rows = index.to_pandas()
    splits = rows.groupby("split", sort=False)["label"]
    return {
        "classes": source.classes,
        "fingerprint": digest([source.classes, *(part["content"] for part in parts.values())]),
        "splits": {name: _balance(labels, source.classes) for name, labels in splits},
        "rejected": len(rejects),
        "summary": source.notes
        | {"unlabelled": int(rows["label"].isna().sum()), "copies": leaks(rows), "rejects": _by_kind(rejects)},
    }


def _balance(labels: pd.Series, classes: tuple[str, ...]) -> dict[str, Any]:
    counts = {name: int((labels == number).sum()) for number, name in enumerate(classes)}
    return {"rows": len(labels)} | ({"positives": counts[classes[1]]} if len(classes) == 2 else {"classes": counts})


def _shard_file(name: str) -> str:
    return f"shards/{name}.parquet"


def _write_shard(files: Files, folder: Location, name: str) -> dict[str, Any]:
    table, rejects = read_rows(files, read_records(folder, name))
    (folder / _shard_file(name)).write_table(table)
    return {
        "index": table.select(INDEX_COLUMNS).to_pydict() | {"shard": [_shard_file(name)] * len(table)},
        # A row's fingerprint ignores letter case, which a cased encoder does not.
        "content": digest(table.select([*INDEX_COLUMNS, "caption", "ocr"]).to_pydict()),
        "rejects": rejects,
    }


def _by_kind(rejects: list[dict[str, str]]) -> dict[str, int]:
    """The commonest kinds first, each under its first row's place and reason."""
    kinds: dict[str, list[str]] = {}
    for reject in rejects:
        kinds.setdefault(reject["reason"].split()[-1], []).append(f"{reject['origin']}: {reject['reason']}")
    return dict(Counter({own[0]: len(own) for own in kinds.values()}).most_common(_MOST_KINDS))


def _check_rejects(rejects: list[dict[str, str]], rows: int, folder: Location) -> None:
    if len(rejects) > _MOST_REJECTED * rows:
        (folder / "shards").delete()
        raise UserError(
            f"{len(rejects):,} of {rows:,} rows cannot be read, more than the {_MOST_REJECTED:.0%} allowed. "
            f"For example {next(iter(_by_kind(rejects)))}. "
            f"Correct or remove them; {folder / _REJECTS} lists them all."
        )
