"""Paths on this machine. `s3` has the same functions, and `Location` says what each promises."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from stat import S_ISREG

from memeray.errors import Failure
from memeray.store.entry import Entry


@contextmanager
def _needing_space(path: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # By its words, since safetensors and Arrow wrap the system's error in their own.
        if any(cause in str(error) for cause in ("No space left on device", "Disk quota exceeded")):
            raise Failure(f"The disk that holds {path} is full. Make room on it.") from None
        raise


def stat(path: str, name: str = "") -> Entry | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if S_ISREG((found := os.stat(path)).st_mode):  # noqa: PTH116  Making a `Path` takes twice as long.
            return Entry(name, found.st_size, found.st_mtime, found.st_mtime_ns)
    return None


def is_folder(path: str) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  `Path.is_dir` raises for a name that is too long.


def files(path: str, recursive: bool) -> Iterator[Entry]:
    for folder, _, names in os.walk(path):
        below = Path(folder).relative_to(path)
        yield from filter(None, (stat(f"{folder}/{name}", (below / name).as_posix()) for name in names))
        if not recursive:
            break


def folders(path: str) -> list[str]:
    return next((names for _, names, _ in os.walk(path)), [])


def read(path: str, start: int, size: int | None) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(start)
        # Python would set aside all of `size` first.
        return file.read(size and min(size, os.fstat(file.fileno()).st_size))


def local(path: str) -> Path:
    return Path(path)


def fetched(path: str) -> AbstractContextManager[Path]:
    return nullcontext(Path(path))


def make_folder(path: str) -> None:
    with _needing_space(path):
        Path(path).mkdir(parents=True, exist_ok=True)


@contextmanager
def staged(path: str, overwrite: bool = True) -> Iterator[Path]:
    partial = Path(f"{path}.{uuid.uuid4().hex[:8]}.partial")
    make_folder(str(partial.parent))
    try:
        with _needing_space(path):
            yield partial
            # Or a loss of power could leave the new name on an empty file.
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            (os.replace if overwrite else os.link)(partial, path)
    finally:
        delete(str(partial))


@contextmanager
def staged_folder(path: str) -> Iterator[Path]:
    make_folder(path)
    with _needing_space(path):
        yield Path(path)


def copy(path: str, to: str) -> None:
    # Files are replaced and never changed in place, so a link is as good as a copy.
    with staged(to) as partial:
        os.link(path, partial)


def delete(path: str) -> None:
    if is_folder(path):
        # Another job may be writing in it, or removing it too.
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)
