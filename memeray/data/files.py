"""A dataset's files, in a folder or in a zip."""

import errno
import functools
import io
import posixpath
import zipfile
import zlib
from dataclasses import dataclass, replace
from typing import IO, Protocol, Self

from pyarrow import fs

from memeray.errors import RowError, UserError
from memeray.store.location import Location

MAX_ROW_FILE_BYTES = 64 * 2**20
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
UNREADABLE = (zipfile.BadZipFile, zlib.error, PermissionError)
"""What is wrong with one file. Other errors, such as a failing disk, must not pass for a bad row."""


class Files(Protocol):
    """Names are relative, with `/` between their parts."""

    def open(self, name: str) -> IO[bytes]: ...

    def stamp(self, name: str) -> tuple[int, int] | None:
        """The file's size and a number that changes with its content, or None if there is no such file."""

    def subfolders(self) -> list[Self]: ...


@dataclass(frozen=True)
class Folder:
    location: Location

    def __str__(self) -> str:
        return str(self.location)

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader((self.location / name).open())

    def stamp(self, name: str) -> tuple[int, int] | None:
        try:
            info = (self.location / name).info()
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return None
            raise UserError(f"Cannot look at {self.location / name}: {error}.") from None
        return (info.size, info.mtime_ns) if info.is_file else None

    def subfolders(self) -> list["Folder"]:
        folders = [info.path for info in self.location.children() if info.type == fs.FileType.Directory]
        return [Folder(Location(path)) for path in sorted(folders)]


@dataclass(frozen=True)
class Zip:
    location: Location
    modified: int
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.location}/{self.prefix}".rstrip("/")

    def open(self, name: str) -> IO[bytes]:
        return _archive(self.location, self.modified).open(self.prefix + name)

    def stamp(self, name: str) -> tuple[int, int] | None:
        try:
            info = _archive(self.location, self.modified).getinfo(self.prefix + name)
        except KeyError:
            return None
        return info.file_size, info.CRC

    def subfolders(self) -> list["Zip"]:
        names = _archive(self.location, self.modified).namelist()
        below = (name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix))
        folders = {name.partition("/")[0] for name in below if "/" in name}
        return [replace(self, prefix=f"{self.prefix}{folder}/") for folder in sorted(folders)]


@functools.lru_cache(maxsize=2)
def _archive(location: Location, modified: int) -> zipfile.ZipFile:
    """Kept open, since a large zip's directory takes seconds to read. `modified` keeps a replaced zip apart."""
    return zipfile.ZipFile(location.open())


def open_files(uri: str) -> Files:
    location = Location.parse(uri)
    if location.is_folder():
        return Folder(location)
    if not location.is_file():
        raise UserError(f"{location} does not exist. Name the dataset's folder or zip.")
    files = Zip(location, location.info().mtime_ns)
    try:
        members = _archive(location, files.modified).infolist()
    except (zipfile.BadZipFile, ValueError):
        raise UserError(
            f"{location} is neither a folder nor a whole zip. Name the dataset's unpacked folder."
        ) from None
    if any(member.flag_bits & 1 for member in members):
        raise UserError(f"{location} is protected by a password. Unpack it, and name the folder.")
    if any(member.compress_type not in _ZIP_METHODS for member in members):
        raise UserError(f"{location} is compressed in a way that Python cannot read. Unpack it, and name the folder.")
    return files


def inside(name: str) -> str:
    """`name` in its plain form, if it stays within the dataset."""
    plain = posixpath.normpath(name.replace("\\", "/"))
    if plain.startswith("/") or plain.partition("/")[0] == ".." or "\0" in plain:
        raise RowError(f"the path {name!r} leads outside the dataset")
    return plain


def read_row_file(files: Files, name: str) -> bytes:
    """A picture, or another file that belongs to a single row."""
    try:
        stamp = files.stamp(name)
        if stamp is None:
            raise RowError(f"{name} is missing")
        if stamp[0] > MAX_ROW_FILE_BYTES:
            raise RowError(f"{name} is larger than the limit of {MAX_ROW_FILE_BYTES >> 20} MB")
        with files.open(name) as file:
            return file.read()
    except UNREADABLE as error:
        raise RowError(f"{name} cannot be read ({error})") from None
