"""A dataset as the user has it: recognised from its layout, and read row by row."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from memeray.data.files import UNREADABLE, Files, Folder, open_files, read_row_file
from memeray.data.layouts import LAYOUTS, Layout, parse_entry, text_field
from memeray.data.rows import Meme, Record
from memeray.errors import RowError, UserError


@dataclass(frozen=True)
class Source:
    files: Files
    layout: Layout

    def records(self) -> Iterator[Record]:
        """One for every row, the unreadable ones included."""
        seen = set()
        for record in self._as_annotated():
            if not record.error and (record.split, record.id) in seen:
                yield replace(record, error="an earlier row of this split has the same id")
            else:
                seen.add((record.split, record.id))
                yield record

    def _as_annotated(self) -> Iterator[Record]:
        try:
            yield from self.layout.read(self.files, self.layout.splits_in(self.files))
        except UNREADABLE as error:
            raise UserError(f"Cannot read the annotations of {self.files}: {error}.") from None

    def fingerprint(self) -> str:
        """Changes with any row or any row's file, without reading the pictures."""
        digest, stamp = hashlib.sha256(self.layout.name.encode()), self.files.stamper()
        for record in self.records():
            stamps = [stamp(name) for name in (record.image_file, record.ocr_file) if name]
            digest.update(repr((record, stamps)).encode())
        return digest.hexdigest()[:20]


def open_source(uri: str) -> Source:
    top = open_files(uri)
    # Archives and downloads usually put one folder above the dataset.
    for candidates in ([top], top.subfolders()):
        found = [Source(files, layout) for files in candidates for layout in LAYOUTS if layout.splits_in(files)]
        if len(found) > 1:
            names = ", ".join(f"{source.layout.name} in {source.files}" for source in found)
            raise UserError(f"{top} holds more than one dataset: {names}. Name a folder that holds one.")
        if found:
            return found[0]
    expected = ", ".join(f"{layout.split_files['train']} ({layout.name})" for layout in LAYOUTS)
    raise UserError(f"{top} is in no layout that memeray reads. It has none of: {expected}.")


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
    ocr = ""
    if (image := read_row_file(files, record.image_file)) is None:
        raise RowError(f"{record.image_file} is missing")
    if record.ocr_file and (content := read_row_file(files, record.ocr_file)):
        try:
            ocr = text_field(parse_entry(content), "img_text") if content.strip() else ""
        except RowError as error:
            raise RowError(f"{record.ocr_file}: {error}") from None
    return Meme(image, record.caption, ocr)
