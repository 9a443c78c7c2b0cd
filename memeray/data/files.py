"""A dataset's files, in a folder or in a zip."""

import errno
import functools
import posixpath
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Protocol, Self

from memeray.data.rows import MAX_FILE_BYTES
from memeray.errors import RowError, UserError
from memeray.store.location import Location

_MOST_EXPANSION, _ALWAYS_UNPACKED_BYTES = 100, 2**28
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
UNREADABLE = (zipfile.BadZipFile, zlib.error, PermissionError)
"""What is wrong with one file. Other errors, such as a failing disk, must not pass for a bad row."""


Stamp = tuple[int, int | str]
"""A file's size, and something that changes with its content."""


class Files(Protocol):
    """Names are relative, with `/` between their parts."""

    @property
    def location(self) -> Location: ...

    def open(self, name: str) -> IO[bytes]: ...

    def read(self, name: str, most: int) -> bytes | None:
        """Up to `most` bytes, or None if there is no such file."""

    def stamp(self, name: str) -> Stamp | None: ...

    def stamper(self) -> Callable[[str], Stamp | None]:
        """`stamp`, for very many files."""

    def names(self, recursive: bool) -> list[str]: ...

    def subfolders(self) -> list[Self]: ...


@dataclass(frozen=True)
class Folder:
    location: Location

    def __str__(self) -> str:
        return str(self.location)

    def open(self, name: str) -> IO[bytes]:
        return (self.location / name).local().open("rb")

    def read(self, name: str, most: int) -> bytes | None:
        # A pipe or a device is no file. In S3 there are none, and asking first would double the requests.
        if not self.location.is_remote and not self.stamp(name):
            return None
        try:
            return (self.location / name).read_range(0, most)
        except FileNotFoundError:
            return None

    def stamp(self, name: str) -> Stamp | None:
        try:
            entry = (self.location / name).stat()
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return None
            raise UserError(f"Cannot look at {self.location / name}: {error}.") from None
        return entry and (entry.size, entry.version)

    def stamper(self) -> Callable[[str], Stamp | None]:
        @functools.cache
        def listing(folder: str) -> dict[str, int]:
            # One request lists a thousand files. Each is kept as one number, as there may be millions.
            entries = (self.location / folder if folder else self.location).files()
            return {entry.name: entry.size << 32 | zlib.crc32(str(entry.version).encode()) for entry in entries}

        def listed(name: str) -> Stamp | None:
            folder, own = posixpath.split(name)
            return divmod(listing(folder)[own], 2**32) if own in listing(folder) else None

        return listed if self.location.is_remote else self.stamp

    def names(self, recursive: bool) -> list[str]:
        return [entry.name for entry in self.location.files(recursive=recursive)]

    def subfolders(self) -> list["Folder"]:
        return list(map(Folder, self.location.folders()))


@dataclass(frozen=True)
class Zip:
    location: Location
    version: int | str
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.location}/{self.prefix}".rstrip("/")

    def open(self, name: str) -> IO[bytes]:
        return _archive(self.location, self.version).open(self.prefix + name)

    def read(self, name: str, most: int) -> bytes | None:
        if not self.stamp(name):
            return None
        with self.open(name) as file:
            return file.read(most)

    def stamper(self) -> Callable[[str], Stamp | None]:
        return self.stamp

    def stamp(self, name: str) -> Stamp | None:
        try:
            info = _archive(self.location, self.version).getinfo(self.prefix + name)
        except KeyError:
            return None
        return info.file_size, info.CRC

    def names(self, recursive: bool) -> list[str]:
        names = _archive(self.location, self.version).namelist()
        below = (name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix) and name[-1] != "/")
        return [name for name in below if recursive or "/" not in name]

    def subfolders(self) -> list["Zip"]:
        folders = {name.partition("/")[0] for name in self.names(recursive=True) if "/" in name}
        return [replace(self, prefix=f"{self.prefix}{folder}/") for folder in sorted(folders)]


@functools.lru_cache(maxsize=2)
def _archive(location: Location, version: int | str) -> zipfile.ZipFile:
    """Kept open, since a large zip's directory takes seconds to read. `version` keeps a replaced zip apart."""
    return zipfile.ZipFile(location.local())


def open_files(uri: str) -> Files:
    location = Location.parse(uri)
    if location.is_folder():
        return Folder(location)
    if not (entry := location.stat()):
        raise UserError(f"{location} does not exist. Name the dataset's table, folder or zip.")
    files = Zip(location, entry.version)
    try:
        members = _archive(location, files.version).infolist()
    except (zipfile.BadZipFile, ValueError):
        raise UserError(
            f"{location} is neither a folder, a whole zip, nor a file that ends in .csv, .tsv, .jsonl or .parquet. "
            "Unpack it, or save it as one of those."
        ) from None
    if any(member.flag_bits & 1 for member in members):
        raise UserError(f"{location} is protected by a password. Unpack it, and name the folder.")
    if any(member.compress_type not in _ZIP_METHODS for member in members):
        raise UserError(f"{location} is compressed in a way that Python cannot read. Unpack it, and name the folder.")
    if any(name.lower() == "[content_types].xml" for name in files.names(recursive=False)):
        raise UserError(f"{location} is an Office document. Save its table as CSV UTF-8.")
    if sum(member.file_size for member in members) > max(_ALWAYS_UNPACKED_BYTES, _MOST_EXPANSION * entry.size):
        raise UserError(f"{location} unpacks to more than the limit of {_MOST_EXPANSION} times its size. Unpack it.")
    return files


def subfolder(files: Files, path: str) -> Files | None:
    name, _, rest = path.partition("/")
    found = next((own for own in files.subfolders() if str(own) == f"{files}/{name}"), None)
    return subfolder(found, rest) if found and rest else found


def inside(name: str) -> str:
    """`name` in its plain form, if it stays within the dataset."""
    plain = posixpath.normpath(name.replace("\\", "/"))
    if plain.startswith("/") or plain.partition("/")[0] == ".." or "\0" in plain:
        raise RowError(f"the path {name!r} leads outside the dataset")
    return plain


def read_row_file(files: Files, name: str) -> bytes | None:
    """A picture, or another file that belongs to a single row. None if it is missing."""
    try:
        content = files.read(name, MAX_FILE_BYTES + 1)
    except UNREADABLE as error:
        raise RowError(f"{name} cannot be read ({error})") from None
    if content and len(content) > MAX_FILE_BYTES:
        raise RowError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
    return content
