"""A dataset as the user has it, read row by row."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from memeray.data.files import UNREADABLE, Files, Folder, read_row_file
from memeray.data.layouts import text_field
from memeray.data.ocr import OcrRule
from memeray.data.rows import Meme, Record
from memeray.data.tables import NOT_UTF8, parse_entry
from memeray.errors import RowError, UserError


@contextmanager
def reading_annotations(where: object) -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise UserError(f"Cannot read the annotations of {where}: {error}.") from None


@dataclass(frozen=True)
class Source:
    layout: str
    classes: tuple[str, ...]
    """Of two, the harmless one comes first."""
    files: Files
    """Where the rows' pictures are."""
    read: Callable[[], Iterator[Record]]
    annotations: tuple[str, ...]
    """The full names of the files that list the rows."""
    notes: dict[str, Any] = field(default_factory=dict)
    """How it was understood, for the user to check."""
    overlaid: OcrRule | None = None
    """Where it gives the words on its pictures: which rows lack them."""

    def without_pictures(self) -> "Source":
        def read() -> Iterator[Record]:
            for own in self.read():
                has_words = own.caption or own.caption_file or own.ocr or own.ocr_file
                yield replace(own, image_file="", label=own.label if has_words else None)

        return replace(self, read=read, overlaid=None)

    def records(self, needs_unique_ids: bool = True) -> Iterator[Record]:
        """One for every row, the unreadable ones included."""
        seen = set()
        for record in self._as_annotated():
            if needs_unique_ids and not record.error and (record.split, record.id) in seen:
                yield replace(record, error="an earlier row of this split has the same id")
            else:
                seen.add((record.split, record.id))
                yield record

    def _as_annotated(self) -> Iterator[Record]:
        with reading_annotations(self.files):
            yield from self.read()

    def fingerprint(self) -> str:
        """Changes with any row or any row's file, without reading the pictures."""
        digest, stamp = hashlib.sha256(repr((self.layout, self.classes, self.notes)).encode()), self.files.stamper()
        for record in self.records(needs_unique_ids=False):
            stamps = [stamp(name) for name in (record.image_file, record.ocr_file, record.caption_file) if name]
            digest.update(repr((record, stamps)).encode())
        return digest.hexdigest()[:20]


def load_memes(files: Files, records: list[Record]) -> list[Meme | RowError]:
    def load(record: Record) -> Meme | RowError:
        try:
            return load_meme(files, record)
        except RowError as error:
            return error

    # A zip is read from this machine's copy, through one handle.
    return files.location.map(load, records) if isinstance(files, Folder) else list(map(load, records))


def load_meme(files: Files, record: Record) -> Meme:
    if record.error:
        raise RowError(record.error)
    ocr, image = record.ocr, None
    if record.image_file and (image := read_row_file(files, record.image_file)) is None:
        raise RowError(f"{record.image_file} is missing")
    if record.ocr_file and (content := read_row_file(files, record.ocr_file)):
        try:
            ocr = text_field(parse_entry(content), "img_text") if content.strip() else ""
        except RowError as error:
            raise RowError(f"{record.ocr_file}: {error}") from None
    return Meme(image, _review(files, record.caption_file) if record.caption_file else record.caption, ocr)


def _review(files: Files, name: str) -> str:
    """One of IMDB's files."""
    if not (content := read_row_file(files, name)):
        raise RowError(f"{name} is missing or empty")
    try:
        return content.decode("utf-8-sig").replace("<br />", " ")
    except UnicodeDecodeError:
        raise RowError(f"{name}: {NOT_UTF8}") from None
