"""A file or a folder, reached through `pyarrow.fs`."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from memeray.errors import UserError


@dataclass(frozen=True)
class Location:
    path: str

    @classmethod
    def parse(cls, uri: str) -> Self:
        if uri.startswith("file://"):
            uri = unquote(urlsplit(uri).path)
        elif "://" in uri:
            raise UserError(f"Cannot reach {uri.partition('://')[0]}:// addresses. Give a path on this machine.")
        return cls(str(Path(uri).expanduser().resolve()))

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.path}/{name}")

    @property
    def filesystem(self) -> fs.FileSystem:
        return fs.LocalFileSystem()

    @property
    def parent(self) -> "Location":
        return Location(self.path.rpartition("/")[0] or "/")

    def local(self) -> Path:
        """For libraries that can only use the local disk."""
        return Path(self.path)

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def is_file(self) -> bool:
        return self.info().type == fs.FileType.File

    def is_folder(self) -> bool:
        return self.info().type == fs.FileType.Directory

    def children(self) -> list[fs.FileInfo]:
        return self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        with self.open() as file:
            return pq.ParquetFile(file).read(columns)

    def make_folder(self) -> None:
        self.filesystem.create_dir(self.path)

    @contextmanager
    def staged(self, *, overwrite: bool = True) -> Iterator[Path]:
        """A local path to write to. The file then appears here, whole or not at all.

        Without `overwrite`, exactly one of several writers succeeds, and the others get FileExistsError.
        """
        self.parent.make_folder()
        partial = Path(f"{self.path}.{uuid.uuid4().hex[:8]}.partial")
        try:
            yield partial
            (os.replace if overwrite else os.link)(partial, self.path)
        finally:
            partial.unlink(missing_ok=True)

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
            pq.write_table(table, file)

    def copy_to(self, other: "Location") -> None:
        with self.open() as source, other.create() as file:
            shutil.copyfileobj(source, file)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            (self.filesystem.delete_dir if self.is_folder() else self.filesystem.delete_file)(self.path)
