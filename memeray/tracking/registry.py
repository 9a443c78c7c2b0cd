"""Students in MLflow's model registry."""

import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import memeray
from memeray.errors import UserError
from memeray.inference.saved import IN_ARTIFACT, Description
from memeray.store.artifacts import Artifact
from memeray.store.location import Location
from memeray.tracking.tracker import Tracker

# Listed, because MLflow's inference of them misses torch and Pillow.
_REQUIREMENTS = (
    *("ftfy", "mlflow", "numpy", "pandas", "pillow", "pyarrow", "pydantic"),
    *("safetensors", "scipy", "tokenizers", "torch"),
)
_ARCHITECTURE_REQUIREMENTS = {"vilt": ("transformers",), "dual_encoder": ("open-clip-torch", "timm", "torchvision")}


def register(tracker: Tracker, student: Artifact) -> str:
    """The `models:/` URI of the student's version, which is created unless it is there already."""
    client, name = tracker.client, tracker.experiment
    import mlflow
    from mlflow.types import ColSpec, Schema

    if versions := client.search_model_versions(f"name = '{name}' and tags.`memeray.key` = '{student.key}'"):
        return f"models:/{name}/{versions[0].version}"

    folder = student.folder / IN_ARTIFACT
    packages = _REQUIREMENTS + _ARCHITECTURE_REQUIREMENTS[Description.read(folder).encoder.architecture]
    signature = mlflow.models.ModelSignature(
        Schema([ColSpec("binary", "image"), ColSpec("string", "text")]),
        Schema([ColSpec("double", "probability"), ColSpec("string", "label"), ColSpec("string", "error")]),
    )
    # The run that trained it is absent when the store was filled under another tracking server or name.
    is_here = client.search_runs([tracker.experiment_id], f"attributes.run_id = '{student.run_id}'")
    mlflow.set_experiment(experiment_id=tracker.experiment_id)
    run = mlflow.start_run(student.run_id) if is_here else mlflow.start_run(run_name="register")
    # MLflow would urge an input example, to infer the signature that is given here.
    with run, warnings.catch_warnings(action="ignore", category=UserWarning):
        logged = mlflow.pyfunc.log_model(
            name="student",
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"model": str(folder.local())},
            code_paths=[str(Path(memeray.__file__).parent)],
            signature=signature,
            # A local build's suffix, as in torch 2.14.1+cpu, is on no public index.
            pip_requirements=[f"{package}=={metadata.version(package).partition('+')[0]}" for package in packages],
        )
    with suppress(mlflow.MlflowException):  # It exists already. Any other cause fails the next call too.
        client.create_registered_model(name)
    tags = {"memeray.key": student.key}
    version = client.create_model_version(name, logged.model_uri, logged.run_id, tags, model_id=logged.model_id).version
    client.set_registered_model_alias(name, "challenger", version)
    return f"models:/{name}/{version}"


def fetch_registered(tracker: Tracker, uri: str) -> Location:
    """The saved student inside `models:/NAME/VERSION` or `models:/NAME@ALIAS`."""
    tracker.client  # noqa: B018
    import mlflow

    try:
        return Location.parse(mlflow.artifacts.download_artifacts(uri)) / "artifacts" / IN_ARTIFACT
    except mlflow.MlflowException as error:
        raise UserError(f"Cannot load {uri} from MLflow at {tracker.shown_uri}: {error.message}") from None
