"""A user's own data: tables of posts, or pictures in a folder for each class."""

import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from memeray.config.settings import Data
from memeray.data.columns import ABSENT, choose_columns, header_score, plain_name
from memeray.data.files import Files, Folder, inside, open_files
from memeray.data.labels import Labels, plain_label, read_labels
from memeray.data.layouts import other_fields, text_field
from memeray.data.pictures import is_picture_name
from memeray.data.rows import SPLITS, Record, storable
from memeray.data.source import Source
from memeray.data.tables import Entry, Row, read_table
from memeray.errors import RowError, UserError

_SAMPLE_ROWS = 1000
_SAMPLE_PICTURES = 20
_SPELLINGS = {"training": "train", "testing": "test"}


def split_named_in(name: str) -> str | None:
    """As in `train.csv`, `memes_dev_seen.jsonl` or `test-00000-of-00002.parquet`."""
    words = "_".join(_SPELLINGS.get(word, word) for word in re.findall("[a-z]+", name.lower()))
    return max((split for split in SPLITS if f"_{split}_" in f"_{words}_"), key=len, default=None)


def _plain_split(text: str) -> str:
    split = "_".join(text.lower().replace("-", " ").split())
    return _SPELLINGS.get(split, split)


def from_tables(files: Files, splits: dict[str, str], settings: Data, labelled: bool) -> Source:
    """`splits` gives each file's split, unless it has a column for that."""
    tables = [_Table.open(files, name, split, settings, labelled) for name, split in splits.items()]
    for part in ("text", "image"):
        if len({part in table.columns for table in tables if table.columns}) > 1:
            lacking = next(table.name for table in tables if table.columns and part not in table.columns)
            raise UserError(f"{lacking} has no {part} column, as the other tables do. Give them the same columns.")
    given, found, first_pictures = _survey(tables)
    if labelled and (unknown := given - set(SPLITS)):
        raise UserError(
            f"The split {min(unknown)!r} has no role. Rename it train, val or test, or set data.split_column=none."
        )
    column = next((table.columns["label"] for table in tables if "label" in table.columns), "")
    if labelled and not column and (settings.label_column not in (None, ABSENT) or settings.positive):
        names = ", ".join(tables[0].names)
        raise UserError(f"No column of labels is among: {names}. Name it with data.label_column.")
    labels = read_labels(found, settings, column, ", ".join(splits))
    pictures = open_files(settings.images) if settings.images else files
    base = _folder_of_pictures(pictures, first_pictures)

    def read() -> Iterator[Record]:
        numbers = itertools.count(1)
        for table in tables:
            for row in table.rows():
                yield table.record(row, next(numbers), labels, pictures, base)

    columns = {part: name for table in tables for part, name in table.columns.items()}
    annotations = tuple(f"{files}/{name}" for name in splits)
    notes = _notes(found, labels) | {"columns": columns}
    return Source(
        "table", labels.classes, pictures, read, annotations, notes, "without_ocr_text" if "ocr" in columns else None
    )


def from_folders(files: Files, names: list[str], settings: Data, labelled: bool) -> Source:
    """Pictures under `CLASS/` or `SPLIT/CLASS/`. Those in no class's folder are unlabelled."""
    above = posixpath.commonpath([posixpath.dirname(name) for name in names]).split("/")
    wrapping = len(list(itertools.takewhile(lambda folder: folder and _plain_split(folder) not in SPLITS, above)))

    def split_and_label(name: str) -> tuple[str, str]:
        folders = name.split("/")[wrapping:-1]
        split = _plain_split(folders.pop(0)) if folders and _plain_split(folders[0]) in SPLITS else "train"
        return split, plain_label(folders[0]) if folders and labelled else ""

    depths = {_depth_of_split(name.split("/")[wrapping:-1]) for name in names if name.count("/") > wrapping}
    if labelled and depths - {None} and depths != {0}:
        raise UserError(f"Arrange {files} as CLASS/picture, or as SPLIT/CLASS/picture with train, val and test alone.")
    places = {name: split_and_label(name) for name in sorted(names)}
    found = Counter(label for _, label in places.values() if label)
    labels = read_labels(found, settings, "", str(files))

    def read() -> Iterator[Record]:
        for name, (split, label) in places.items():
            shown = storable(name)
            try:
                yield Record(split, shown, shown, labels.number(label), image_file=_picture_path(name, files, ""))
            except RowError as error:
                yield Record(split, shown, shown, error=str(error))

    return Source("folders", labels.classes, files, read, (), _notes(found, labels))


def _depth_of_split(folders: list[str]) -> int | None:
    return next((depth for depth, folder in enumerate(folders) if _plain_split(folder) in SPLITS), None)


def _notes(found: Counter[str], labels: Labels) -> dict[str, Any]:
    """What became of each label, where a misspelt one would show."""
    by_class = {
        name: {label: rows for label, rows in found.most_common(20) if labels.number(label) == number}
        for number, name in enumerate(labels.classes)
    }
    return {"labels": by_class} if found else {}


@dataclass(frozen=True)
class _Table:
    files: Files
    name: str
    split: str
    settings: Data
    names: tuple[str, ...] = ()
    columns: dict[str, str] = field(default_factory=dict)
    """By the part that each plays."""

    @classmethod
    def open(cls, files: Files, name: str, split: str, settings: Data, labelled: bool) -> "_Table":
        table, first_error = cls(files, name, split, settings), None
        names: dict[str, None] = {}
        sample: list[Entry] = []
        # JSON Lines may first give a field in any row.
        for origin, entry in table.rows():
            if isinstance(entry, RowError):
                first_error = first_error or f"{origin}: {entry}"
                continue
            names |= dict.fromkeys(entry)
            if len(sample) < _SAMPLE_ROWS:
                sample.append(entry)
        if not sample:
            if first_error:
                raise UserError(f"No row can be read. For example {first_error}.")
            return table
        # A test split often has no labels.
        has_labels = not settings.label_column or plain_name(settings.label_column) in map(plain_name, names)
        parts = ["text", "image", "ocr", "id", "split", *["label"] * (labelled and has_labels)]
        return replace(table, names=tuple(names), columns=choose_columns(list(names), sample, settings, parts, name))

    def rows(self) -> Iterator[Row]:
        return read_table(self.files, self.name, partial(header_score, self.settings))

    def values(self, *parts: str) -> Iterator[tuple[str, str]]:
        """Each one that can be read and is not empty, after its part."""
        for _, entry in self.rows() if self.columns.keys() & parts else ():
            for part in parts:
                with suppress(RowError):
                    if isinstance(entry, dict) and (value := self._field(entry, part)):
                        yield part, value

    def record(self, row: Row, number: int, labels: Labels, pictures: Files, base: str) -> Record:
        (origin, entry), split, row_id = row, self.split, "" if "id" in self.columns else str(number)
        try:
            if isinstance(entry, RowError):
                raise entry
            if not (row_id := row_id or self._field(entry, "id")):
                raise RowError(f"`{self.columns['id']}` is missing")
            if "split" in self.columns and not (split := _plain_split(self._field(entry, "split"))):
                raise RowError(f"`{self.columns['split']}` is missing")
            caption, ocr, picture, label = (self._field(entry, part) for part in ("text", "ocr", "image", "label"))
            if not (caption or ocr or picture):
                raise RowError("it has neither text nor a picture")
            return Record(
                split,
                row_id,
                origin,
                labels.number(plain_label(label)),
                caption,
                _picture_path(picture, pictures, base) if picture and self.settings.reads_pictures else "",
                ocr=ocr,
                columns=other_fields(entry, *self.columns.values()),
            )
        except RowError as error:
            return Record(split or self.split, row_id, origin, error=str(error))

    def _field(self, entry: Entry, part: str) -> str:
        if (name := self.columns.get(part)) is None:
            return ""
        if part == "label" and isinstance(entry.get(name), bool):
            return str(entry[name])
        return text_field(entry, name).strip()


def _survey(tables: list[_Table]) -> tuple[set[str], Counter[str], list[str]]:
    """The splits, the rows of each label, and the first few pictures."""
    splits: set[str] = set()
    labels: Counter[str] = Counter()
    pictures: list[str] = []
    for part, value in (own for table in tables for own in table.values("split", "label", "image")):
        if part == "split":
            splits.add(_plain_split(value))
        elif part == "label":
            labels[plain_label(value)] += 1
        elif len(pictures) < _SAMPLE_PICTURES:
            pictures.append(value)
    del labels[""]
    return splits, labels, pictures


def _folder_of_pictures(pictures: Files, given: list[str]) -> str:
    """A table often gives bare file names, of pictures in one folder beside it."""
    bare = [name for name in given if not re.search(r"[/\\\0]", name) and is_picture_name(name)]
    if not bare or any(map(pictures.stamp, bare)):
        return ""
    holding = [own for own in pictures.subfolders() if any(map(own.stamp, bare))]
    return f"{str(holding[0]).rpartition('/')[2]}/" if len(holding) == 1 else ""


def _picture_path(given: str, pictures: Files, base: str) -> str:
    name = given.removeprefix(f"{pictures}/")
    if "://" in name:
        raise RowError("the picture is an address, which memeray does not fetch; download it, and give its path")
    name = inside(base + name)
    is_on_disk = isinstance(pictures, Folder) and not pictures.location.is_remote
    if is_on_disk and not os.path.realpath(f"{pictures}/{name}").startswith(f"{pictures}/"):
        raise RowError(f"the path {given!r} is a link that leads outside the dataset; set data.images")
    return name
