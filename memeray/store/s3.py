"""`s3://` paths. `disk` has the same functions, and `Location` says what each promises.

It stands on boto3, as `pyarrow.fs` has no conditional put, and reports every refusal as the same OSError.
"""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from memeray.errors import UserError
from memeray.store import cache, disk
from memeray.store.entry import Entry
from memeray.store.s3_client import THREADS, call

Item = TypeVar("Item")
Result = TypeVar("Result")

_MULTIPART_BYTES = 64 * 2**20
_FIRST_CONTACT_SECONDS = 3
_reached: set[str] = set()


def checked(uri: str) -> str:
    """The URI in its plain form. A wrong bucket, address or credential fails here, before any work."""
    bucket, *parts = uri[len("s3://") :].split("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"\?\w[\w-]*=", uri):
        # Not quoted, as it may hold a secret.
        raise UserError(
            "Write an S3 address as s3://BUCKET/PATH, with no credentials or options in it. "
            "Those come from AWS's usual variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    path = "/".join([f"s3://{bucket}", *filter(None, parts)])
    if bucket not in _reached:
        call(path, partial(_list, MaxKeys=1), _FIRST_CONTACT_SECONDS)
        _reached.add(bucket)
    return path


def at_once(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """A request spends most of its time waiting."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _list(client: Any, bucket: str, key: str, **options: Any) -> dict[str, Any]:
    return client.list_objects_v2(Bucket=bucket, Prefix=f"{key}/" if key else "", **options)


def _pages(path: str, **options: Any) -> Iterator[dict[str, Any]]:
    while True:
        yield (page := call(path, partial(_list, **options)))
        if not page["IsTruncated"]:
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def stat(path: str) -> Entry | None:
    try:
        found = call(path, lambda client, bucket, key: key and client.head_object(Bucket=bucket, Key=key))
    except FileNotFoundError:
        return None
    return Entry("", found["ContentLength"], found["LastModified"].timestamp(), found["ETag"]) if found else None


def is_folder(path: str) -> bool:
    return bool(call(path, partial(_list, MaxKeys=1)).get("Contents"))


def files(path: str, recursive: bool) -> Iterator[Entry]:
    for page in _pages(path, **({} if recursive else {"Delimiter": "/"})):
        for found in page.get("Contents", ()):
            # Consoles mark a folder with an empty object.
            if not found["Key"].endswith("/"):
                name = found["Key"].removeprefix(page["Prefix"])
                yield Entry(name, found["Size"], found["LastModified"].timestamp(), found["ETag"])


def folders(path: str) -> list[str]:
    pages = _pages(path, Delimiter="/")
    return [own["Prefix"].removeprefix(page["Prefix"])[:-1] for page in pages for own in page.get("CommonPrefixes", ())]


def read(path: str, start: int, size: int | None) -> bytes:
    part = {} if size is None else {"Range": f"bytes={start}-{start + size - 1}"}
    try:
        return call(path, lambda client, bucket, key: client.get_object(Bucket=bucket, Key=key, **part)["Body"].read())
    except EOFError:
        return b""


def _download(path: str, to: Path) -> None:
    def in_one_request(client: Any, bucket: str, key: str) -> None:
        # Several could mix two versions of a checkpoint.
        with to.open("wb") as file:
            shutil.copyfileobj(client.get_object(Bucket=bucket, Key=key)["Body"], file, 2**20)

    to.parent.mkdir(parents=True, exist_ok=True)
    call(path, in_one_request)


def local(path: str) -> Path:
    name = PurePosixPath(path).name
    if entry := stat(path):
        return cache.copy_of((path, entry.version), name, partial(_download, path))
    # A key may hold `..`, which must not lead out of the copy.
    entries = [entry for entry in files(path, True) if not {"", ".."} & set(entry.name.split("/"))]
    if not entries:
        raise FileNotFoundError(path)

    def download(to: Path) -> None:
        at_once(lambda entry: _download(f"{path}/{entry.name}", to / entry.name), entries)

    return cache.copy_of((path, [(entry.name, entry.version) for entry in entries]), name, download)


@contextmanager
def fetched(path: str) -> Iterator[Path]:
    with cache.scratch() as folder:
        _download(path, folder / "file")
        yield folder / "file"


def make_folder(path: str) -> None:
    """A prefix needs no making."""


def _upload(file: Path, path: str, overwrite: bool = True) -> None:
    def upload(client: Any, bucket: str, key: str) -> None:
        with file.open("rb") as content:
            if overwrite and file.stat().st_size > _MULTIPART_BYTES:
                client.upload_fileobj(content, bucket, key)
            else:
                client.put_object(Body=content, Bucket=bucket, Key=key, **({} if overwrite else {"IfNoneMatch": "*"}))

    call(path, upload)


@contextmanager
def staged(path: str, overwrite: bool = True) -> Iterator[Path]:
    with cache.scratch() as folder:
        yield folder / "file"
        _upload(folder / "file", path, overwrite)


@contextmanager
def staged_folder(path: str) -> Iterator[Path]:
    with cache.scratch() as folder:
        yield folder
        at_once(lambda entry: _upload(folder / entry.name, f"{path}/{entry.name}"), disk.files(str(folder), True))


def copy(path: str, to: str) -> None:
    source = call(path, lambda client, bucket, key: {"Bucket": bucket, "Key": key})
    call(to, lambda client, bucket, key: client.copy(source, bucket, key))


def delete(path: str) -> None:
    def remove(own: str) -> None:
        call(own, lambda client, bucket, key: client.delete_object(Bucket=bucket, Key=key))

    at_once(remove, [f"{path}/{entry.name}" for entry in files(path, True)] or [path])
