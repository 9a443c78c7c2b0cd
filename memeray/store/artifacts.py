"""Immutable artifacts, found by a key that derives from everything they depend on.

<store>/<stage>/<key>/manifest.json   its creation publishes the artifact
<store>/<stage>/<key>/<attempt>/      one writer's files; the manifest names the winner's
<store>/<stage>/<key>/checkpoint/     training state and finished shards, until the artifact is published
"""

import hashlib
import json
import uuid
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from memeray import __version__
from memeray.errors import Failure, UserError, check_format
from memeray.progress import say
from memeray.store.location import Location

FORMAT = 1
MANIFEST, LEDGER = "manifest.json", "ledger.json"

_DATA_FILES = (".parquet", ".examples", ".safetensors", ".npy", ".onnx", ".data")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Spec:
    """Everything that decides an artifact's content."""

    stage: str
    version: int
    """Raised whenever the stage's code would write something else from the same settings and inputs."""
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """Keys of upstream artifacts, and fingerprints of source data and models."""
    names: dict[str, Any] = field(default_factory=dict)
    """What the user called that data and those models. Recorded, but no part of the key."""

    @cached_property
    def key(self) -> str:
        return digest([self.stage, self.version, self.settings, self.inputs])


@dataclass(frozen=True)
class Artifact:
    spec: Spec
    folder: Location
    result: dict[str, Any]
    run_id: str
    """The MLflow run that made it. Empty if MLflow was out of reach."""

    @property
    def key(self) -> str:
        return self.spec.key


def by_stage(artifacts: Iterable[Artifact]) -> dict[str, Artifact]:
    """The second of one stage is `STAGE_2`."""
    named, counts = {}, Counter[str]()
    for artifact in artifacts:
        counts[stage := artifact.spec.stage] += 1
        named[stage + f"_{counts[stage]}" * (counts[stage] > 1)] = artifact
    return named


@dataclass(frozen=True)
class Store:
    root: Location

    def create(self) -> None:
        try:
            self.root.make_folder()
        except OSError as error:
            raise UserError(f"Cannot use {self.root} as the store: {error}. Name a folder with --store.") from None

    def find(self, spec: Spec) -> Artifact | None:
        """An artifact that has lost data is withdrawn, so that it is made again."""
        location = self._home(spec) / MANIFEST
        try:
            manifest = location.read_json()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except json.JSONDecodeError:
            self._withdraw_damaged(spec, location)
            return None
        check_format(manifest["format"], FORMAT, location)
        folder = self._home(spec) / manifest["folder"]
        if damaged := _damage(folder, manifest.get("sizes", {})):
            self._withdraw_damaged(spec, damaged)
            return None
        return Artifact(spec, folder, manifest["result"], manifest["run_id"])

    def withdraw(self, spec: Spec) -> None:
        """Its files stay until another attempt is published."""
        (self._home(spec) / MANIFEST).delete()

    def _withdraw_damaged(self, spec: Spec, damaged: Location) -> None:
        say(f"{spec.stage}: {damaged} is missing or cut short, so the stage runs again")
        self.withdraw(spec)

    def draft(self, spec: Spec) -> Location:
        """A folder that no other writer knows."""
        folder = self._home(spec) / uuid.uuid4().hex[:8]
        folder.make_folder()
        return folder

    def checkpoint(self, spec: Spec) -> Location:
        # In a folder of its own, so that what a write killed halfway left behind is removed with it.
        return self._home(spec) / "checkpoint" / "state.safetensors"

    def ledger(self, spec: Spec) -> Location:
        """The one file that changes: a record of work that later jobs add to."""
        return self._home(spec) / LEDGER

    def publish(self, spec: Spec, draft: Location, result: dict[str, Any], run_id: str) -> Artifact:
        """Make `draft` the artifact, unless another writer got there first. Every other attempt's files go."""
        manifest = {
            "format": FORMAT,
            "memeray": __version__,
            "stage": spec.stage,
            "version": spec.version,
            "settings": spec.settings,
            "inputs": spec.inputs,
            "names": spec.names,
            "folder": draft.name,
            "sizes": _sizes(draft),
            "result": result,
            "run_id": run_id,
        }
        with suppress(FileExistsError):
            (self._home(spec) / MANIFEST).write_json(manifest, overwrite=False)
        # The manifest says who won: a put that S3 took but never confirmed is refused when it is repeated.
        if (artifact := self.find(spec)) is None:
            raise Failure(f"Files of {draft} were removed while it was being published.")
        for folder in self._home(spec).folders():
            if folder != artifact.folder:
                folder.delete()
        return artifact

    def _home(self, spec: Spec) -> Location:
        return self.root / spec.stage / spec.key


def _sizes(folder: Location) -> dict[str, int]:
    return {entry.name: entry.size for entry in folder.files(recursive=True) if entry.name.endswith(_DATA_FILES)}


def _damage(folder: Location, recorded: dict[str, int]) -> Location | None:
    if not recorded:
        return None if folder.is_folder() else folder
    sizes = _sizes(folder)
    return next((folder / name for name, size in recorded.items() if sizes.get(name, -1) < size), None)
