"""Students in MLflow's model registry."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import memeray
from memeray.data import ocr
from memeray.errors import UserError
from memeray.inference.saved import IN_ARTIFACT, SavedModel
from memeray.store.location import Location
from memeray.tracking.runs import run_of
from memeray.tracking.tracker import Tracker

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

IN_DOWNLOAD = f"artifacts/{IN_ARTIFACT}"

_SECONDS_FOR_THE_RUN = 30
_FINGERPRINT = "memeray.fingerprint"
# Listed, because MLflow's inference of them misses torch and Pillow.
_REQUIREMENTS = (
    *("filelock", "ftfy", "mlflow", "numpy", "pandas", "pillow", "pyarrow", "pydantic"),
    *("safetensors", "tokenizers", "torch"),
)
_ARCHITECTURE_REQUIREMENTS = {
    "vilt": ("transformers",),
    "text": ("transformers",),
    "dual_encoder": ("open-clip-torch", "timm", "torchvision"),
}


@dataclass(frozen=True)
class Version:
    name: str
    number: str
    fingerprint: str
    """Of the saved model inside."""

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @classmethod
    def of(cls, found: "ModelVersion") -> "Version":
        if _FINGERPRINT not in found.tags:
            raise UserError(
                f"Version {found.version} of {found.name} was not registered by memeray. Name one that was."
            )
        return cls(found.name, str(found.version), found.tags[_FINGERPRINT])


def find_version(tracker: Tracker, uri: str) -> Version | None:
    """For `models:/NAME/VERSION` or `models:/NAME@ALIAS`."""
    if not (parts := re.fullmatch(r"models:/([\w.-]+)(?:/(\d+)|@([\w-]+))", uri)):
        raise UserError(f"Cannot read {uri}. Write models:/NAME/VERSION or models:/NAME@ALIAS.")
    name, number, alias = parts.groups()
    if alias:
        # Searching tells a missing model from a failing server, where MLflow's getters raise for both.
        models = tracker.client.search_registered_models(f"name = '{name}'")
        number = models[0].aliases.get(alias) if models else None
    versions = number and tracker.client.search_model_versions(f"name = '{name}' and version_number = {int(number)}")
    return Version.of(versions[0]) if versions else None


def versions_of(tracker: Tracker, model: SavedModel) -> list[Version]:
    """Under whatever names it is registered."""
    found = tracker.client.search_model_versions(f"tags.`{_FINGERPRINT}` = '{model.fingerprint}'")
    return list(map(Version.of, found))


def register(tracker: Tracker, model: SavedModel, run_id: str, key: str = "") -> Version:
    """Creates the model's version and makes it the challenger, unless it is there already.

    Where MLflow was out of reach in training there is no `run_id`, and the run is found by the artifact's `key`.
    """
    client, name = tracker.client, tracker.experiment
    import mlflow
    from mlflow.types import ColSpec, Schema
    from mlflow.types.schema import AnyType

    if existing := [version for version in versions_of(tracker, model) if version.name == name]:
        return existing[0]

    if not run_id and tracker.courier.settle(_SECONDS_FOR_THE_RUN):
        run_id = run_of(client, tracker.experiment_id, key)
    packages = _REQUIREMENTS + _ARCHITECTURE_REQUIREMENTS[model.description.encoder.architecture]
    packages += ocr.PACKAGES if model.description.ocr else ()
    # Required, or a misnamed column would be dropped in silence.
    inputs = {"text": True, "image": model.description.encoder.architecture != "text", "ocr": False}
    # Of any type, since MLflow would refuse a whole request for one row that it could not convert.
    signature = mlflow.models.ModelSignature(
        Schema([ColSpec(AnyType(), name, required) for name, required in inputs.items()]),
        Schema([ColSpec("double", "probability"), ColSpec("string", "label"), ColSpec("string", "error")]),
    )
    # The run that trained it is absent when the store was filled under another tracking server or name.
    is_here = client.search_runs([tracker.experiment_id], f"attributes.run_id = '{run_id}'")
    # MLflow would urge an input example, to infer the signature that is given here.
    with (
        tracker.as_current(),
        mlflow.start_run(run_id if is_here else None, tracker.experiment_id, None if is_here else "register"),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        logged = mlflow.pyfunc.log_model(
            name="student",
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"model": str(model.folder.local())},
            code_paths=[str(Path(memeray.__file__).parent)],
            signature=signature,
            # A local build's suffix, as in torch 2.14.1+cpu, is on no public index.
            pip_requirements=[f"{package}=={metadata.version(package).partition('+')[0]}" for package in packages],
        )
        with suppress(mlflow.MlflowException):  # It exists already. Any other cause fails the next call too.
            client.create_registered_model(name)
        created = client.create_model_version(
            name,
            logged.model_uri,
            logged.run_id,
            {_FINGERPRINT: model.fingerprint},
            description=(model.folder / "README.md").read_bytes().decode(),
            model_id=logged.model_id,
        )
    client.set_registered_model_alias(name, "challenger", created.version)
    return Version(name, str(created.version), model.fingerprint)


def download(tracker: Tracker, version: Version, folder: Location) -> None:
    """Afterwards the saved model is `folder / IN_DOWNLOAD`."""
    import mlflow

    with tracker.as_current(), folder.staged_folder() as path:
        mlflow.artifacts.download_artifacts(version.uri, dst_path=str(path))
