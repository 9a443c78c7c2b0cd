"""Immutable artifacts, found by a key that derives from everything they depend on.

<store>/<stage>/<key>/manifest.json   its creation publishes the artifact
<store>/<stage>/<key>/<attempt>/      one writer's files; the manifest names the winner's
<store>/<stage>/<key>/checkpoint/     training state, until the artifact is published
"""

import hashlib
import json
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from memeray import __version__
from memeray.errors import UserError, check_format
from memeray.store.location import Location

FORMAT = 1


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
    """The MLflow run that made it."""

    @property
    def key(self) -> str:
        return self.spec.key


@dataclass(frozen=True)
class Store:
    root: Location

    def create(self) -> None:
        try:
            self.root.make_folder()
        except OSError as error:
            raise UserError(f"Cannot use {self.root} as the store: {error}. Name a folder with --store.") from None

    def find(self, spec: Spec) -> Artifact | None:
        location = self._home(spec) / "manifest.json"
        if not location.is_file():
            return None
        manifest = location.read_json()
        check_format(manifest["format"], FORMAT, location)
        folder = self._home(spec) / manifest["folder"]
        if not folder.is_folder():
            raise UserError(f"{folder} was removed from the store. Remove {self._home(spec)} too, to make it again.")
        return Artifact(spec, folder, manifest["result"], manifest["run_id"])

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
        return self._home(spec) / "ledger.json"

    def publish(self, spec: Spec, draft: Location, result: dict[str, Any], run_id: str) -> Artifact:
        """Make `draft` the artifact. If another writer got there first, return theirs."""
        manifest = {
            "format": FORMAT,
            "memeray": __version__,
            "stage": spec.stage,
            "version": spec.version,
            "settings": spec.settings,
            "inputs": spec.inputs,
            "names": spec.names,
            "folder": draft.info().base_name,
            "result": result,
            "run_id": run_id,
        }
        try:
            (self._home(spec) / "manifest.json").write_json(manifest, overwrite=False)
        except FileExistsError:
            draft.delete()
        self.checkpoint(spec).parent.delete()
        artifact = self.find(spec)
        assert artifact is not None
        return artifact

    def _home(self, spec: Spec) -> Location:
        return self.root / spec.stage / spec.key
