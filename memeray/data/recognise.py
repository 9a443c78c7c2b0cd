"""From what `--data` names to the way in which it is read."""

import re
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from memeray.config.settings import Data
from memeray.data.exports import from_folders, from_tables, split_named_in
from memeray.data.files import UNREADABLE, Files, Folder, open_files
from memeray.data.layouts import LAYOUTS
from memeray.data.pictures import is_picture_name
from memeray.data.source import Source
from memeray.data.tables import is_table
from memeray.errors import UserError
from memeray.store.location import Location


def open_source(uri: str, settings: Data | None = None, labelled: bool = True) -> Source:
    """Unless `labelled`, the labels of tables and folders are not read, so nothing need say what they mean."""
    try:
        return _recognise(uri, settings or Data(), labelled)
    except UNREADABLE as error:
        raise UserError(f"Cannot read the annotations of {uri}: {error}.") from None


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
        found = [(files, layout) for files in candidates for layout in LAYOUTS if layout.is_in(files)]
        if found:
            _require_one(top, [f"{layout.name} in {files}" for files, layout in found])
            ((files, layout),) = found
            annotations = tuple(f"{files}/{name}" for name in layout.split_files.values())
            return Source(
                layout.name, layout.classes, files, partial(layout.read, files, layout.splits_in(files)), annotations
            )
    for candidates in levels:
        if tables := [(files, names) for files in candidates if (names := list(filter(is_table, _visible(files))))]:
            _require_one(top, [f"tables in {files}" for files, _ in tables])
            return from_tables(tables[0][0], _splits_of(*tables[0]), settings, labelled)
    if pictures := list(filter(is_picture_name, _visible(top, recursive=True))):
        return from_folders(top, pictures, settings, labelled)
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
