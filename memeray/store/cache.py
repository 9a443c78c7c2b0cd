"""This machine's copies of files in object storage."""

import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from memeray.store import disk

_KEPT_SECONDS = 14 * 86400


@cache
def _root() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "memeray"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for home in root.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - home.stat().st_mtime > _KEPT_SECONDS:
                disk.delete(str(home))
    return root


@contextmanager
def scratch() -> Iterator[Path]:
    """Beside the copies, where what a killed process leaves expires too."""
    folder = str(_root() / f"tmp{uuid.uuid4().hex}")
    try:
        with disk.staged_folder(folder) as path:
            yield path
    finally:
        disk.delete(folder)


def copy_of(content: object, name: str, download: Callable[[Path], None]) -> Path:
    """`content` tells one version from another. Of several processes that want the same, one downloads it."""
    home = _root() / hashlib.sha256(repr(content).encode()).hexdigest()[:20]
    disk.make_folder(str(home))
    os.utime(home)
    with FileLock(home / ".lock"):
        if not (home / name).exists():
            with scratch() as folder:
                download(folder / name)
                (folder / name).rename(home / name)
    return home / name
