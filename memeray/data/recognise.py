"""From what `--data` names to the way in which it is read."""

import re
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from memeray.config.settings import Data
from memeray.data.exports import from_folders, from_tables, split_named_in
from memeray.data.files import Files, Folder, open_files
from memeray.data.labels import plain_label
from memeray.data.layouts import MEME_LAYOUTS
from memeray.data.pictures import is_picture_name
from memeray.data.source import Source, reading_annotations
from memeray.data.tables import is_table
from memeray.data.text_layouts import TEXT_LAYOUTS
from memeray.errors import UserError
from memeray.store.location import Location

_LAYOUTS = (*MEME_LAYOUTS, *TEXT_LAYOUTS)


def open_source(uri: str, settings: Data | None = None, labelled: bool = True) -> Source:
    """Unless `labelled`, the labels of tables and folders are not read, so nothing need say what they mean."""
    settings = settings or Data()
    with reading_annotations(uri):
        source = _recognise(uri, settings, labelled)
    if (
        labelled
        and settings.classes
        and list(map(plain_label, settings.classes)) != list(map(plain_label, source.classes))
    ):
        raise UserError(
            f"The classes of {source.layout} are {', '.join(source.classes)}, not {', '.join(settings.classes)}."
        )
    if source.layout == "folders" and not settings.reads_pictures:
        raise UserError(f"{uri} has only pictures, and the model reads only text. data.ocr=true reads their words.")
    return source if settings.reads_pictures else source.without_pictures()


def with_columns_of(other: Data, settings: Data, uri: str) -> Data:
    """Where `uri` has them. A post that was read from other columns would not be known as a copy of itself."""
    names = ("text_column", "image_column", "ocr_column")
    if taken := {name: getattr(other, name) for name in names if getattr(other, name) and not getattr(settings, name)}:
        with suppress(UserError):
            open_source(uri, merged := settings.model_copy(update=taken), labelled=False)
            return merged
    return settings


def _recognise(uri: str, settings: Data, labelled: bool) -> Source:
    location = Location.parse(uri)
    if is_table(location.name) and location.is_file():
        return from_tables(Folder(location.parent), {location.name: "train"}, settings, labelled)
    top = open_files(uri)
    # Archives and downloads usually put one folder above the dataset.
    levels = [[top], [own for own in top.subfolders() if not _is_hidden(PurePosixPath(str(own)).name)]]
    for candidates in () if settings.describes_a_table else levels:
        found = [(files, layout) for files in candidates for layout in _LAYOUTS if layout.is_in(files)]
        if found:
            _require_one(top, [f"{layout.name} in {files}" for files, layout in found])
            ((files, layout),) = found
            annotations = tuple(f"{files}/{name}" for name in layout.split_files.values())
            read = partial(layout.read, files, layout.splits_in(files))
            return Source(layout.name, layout.classes, files, read, annotations, {}, layout.overlaid)
    for candidates in levels:
        if tables := [(files, names) for files in candidates if (names := list(filter(is_table, _visible(files))))]:
            _require_one(top, [f"tables in {files}" for files, _ in tables])
            return from_tables(tables[0][0], _splits_of(*tables[0]), settings, labelled)
    if pictures := list(filter(is_picture_name, _visible(top, recursive=True))):
        return from_folders(top, pictures, settings, labelled)
    if names := [layout.name for level in levels for files in level for layout in _LAYOUTS if layout.is_in(files)]:
        raise UserError(f"{top} holds {names[0]}, whose columns and classes are fixed. Leave those settings unset.")
    raise UserError(
        f"{top} is in no layout that memeray reads. It has no CSV, TSV, JSON Lines or Parquet file, and no pictures."
    )


def _is_hidden(name: str) -> bool:
    """Or left by macOS's archiver, or by an open spreadsheet."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in name.split("/"))


def _visible(files: Files, recursive: bool = False) -> list[str]:
    return sorted(name for name in files.names(recursive) if not _is_hidden(name))


def _require_one(top: Files, datasets: list[str]) -> None:
    if len(datasets) > 1:
        raise UserError(f"{top} holds more than one dataset: {', '.join(datasets)}. Name a folder that holds one.")


def _splits_of(files: Files, names: list[str]) -> dict[str, str]:
    splits = {name: split for name in names if (split := split_named_in(name))}
    # Only numbered parts of one export share a split. Anything else may be a second copy of its rows.
    exports = {re.sub(r"\d+-of-\d+", "", name) for name in names}
    if len(names) > 1 and (len(splits) < len(names) or len(exports) > len(set(splits.values()))):
        raise UserError(
            f"{files} holds several tables: {', '.join(names[:10])}. "
            "Name one with --data, or keep one each for train, val and test, named so."
        )
    return splits or {names[0]: "train"}
