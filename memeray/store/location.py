"""A file or a folder, on this machine or in S3."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from memeray.errors import Failure, UserError
from memeray.store import disk, s3
from memeray.store.entry import Entry

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Location:
    path: str
    """Absolute, or an `s3://` address."""

    @classmethod
    def parse(cls, uri: str) -> Self:
        if uri.lower().startswith("s3://"):
            return cls(s3.checked(uri))
        if uri.startswith("file://"):
            uri = unquote(urlsplit(uri).path)
        elif "://" in uri:
            raise UserError(f"Cannot reach {uri.partition('://')[0]}:// addresses. Give a path or an s3:// address.")
        return cls(str(Path(uri).expanduser().resolve()))

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.path}/{name}")

    @property
    def is_remote(self) -> bool:
        return self.path.startswith("s3://")

    @property
    def _storage(self) -> Any:
        return s3 if self.is_remote else disk

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.path.rpartition("/")[0] or "/")

    def stat(self) -> Entry | None:
        """None unless it is a file."""
        return self._storage.stat(self.path)

    def is_file(self) -> bool:
        return self.stat() is not None

    def is_folder(self) -> bool:
        return self._storage.is_folder(self.path)

    def files(self, *, recursive: bool = False) -> Iterator[Entry]:
        return self._storage.files(self.path, recursive)

    def folders(self) -> list["Location"]:
        return [self / name for name in sorted(self._storage.folders(self.path))]

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """For many small reads or writes here, which overlap where each has a network to wait for."""
        return s3.at_once(function, items) if self.is_remote else list(map(function, items))

    def local(self) -> Path:
        """For libraries that read only the local disk. From S3 it is a copy that this machine keeps."""
        return self._storage.local(self.path)

    def fetched(self) -> AbstractContextManager[Path]:
        """The same for a file that will not be read again."""
        return self._storage.fetched(self.path)

    def read_bytes(self) -> bytes:
        return self._storage.read(self.path, 0, None)

    def read_range(self, start: int, size: int) -> bytes:
        """Fewer bytes, where the file ends sooner."""
        return self._storage.read(self.path, start, size)

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        try:
            with pa.BufferReader(self.read_bytes()) if self.is_remote else pa.OSFile(self.path) as file:
                return pq.ParquetFile(file).read(columns)
        except pa.ArrowInvalid:
            raise Failure(f"{self} is cut short or damaged.") from None

    def make_folder(self) -> None:
        self._storage.make_folder(self.path)

    def staged(self, *, overwrite: bool = True) -> AbstractContextManager[Path]:
        """A local path to write to. The file then appears here, whole or not at all.

        Without `overwrite`, exactly one of several writers succeeds, and the others get FileExistsError.
        """
        return self._storage.staged(self.path, overwrite)

    def staged_folder(self) -> AbstractContextManager[Path]:
        """A local folder to write in. Its files are here by the end of the block, though not all at one moment."""
        return self._storage.staged_folder(self.path)

    @contextmanager
    def create(self, *, overwrite: bool = True) -> Iterator[BinaryIO]:
        with self.staged(overwrite=overwrite) as partial, partial.open("wb") as file:
            yield file

    def write_bytes(self, content: bytes, *, overwrite: bool = True) -> None:
        with self.create(overwrite=overwrite) as file:
            file.write(content)

    def write_json(self, content: Any, *, overwrite: bool = True) -> None:
        self.write_bytes(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n", overwrite=overwrite)

    def write_table(self, table: pa.Table) -> None:
        with self.create() as file:
            # Both would copy and compare every picture, and nothing here searches a file.
            pq.write_table(table, file, use_dictionary=False, write_statistics=False)

    def copy_to(self, other: "Location") -> None:
        """Of a file, within one store."""
        self._storage.copy(self.path, other.path)

    def delete(self) -> None:
        self._storage.delete(self.path)
