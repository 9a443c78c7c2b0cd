"""From a `--model` argument to a saved model, and to the data that it is judged on."""

from memeray.config.settings import Data
from memeray.errors import UserError
from memeray.inference.saved import SavedModel
from memeray.stages.pipeline import Pipeline
from memeray.store.artifacts import Spec
from memeray.store.location import Location
from memeray.tracking import registry
from memeray.tracking.registry import Version


def open_model(pipeline: Pipeline, uri: str) -> SavedModel:
    return fetch(pipeline, open_version(pipeline, uri)) if _is_registered(uri) else SavedModel.open(Location.parse(uri))


def open_version(pipeline: Pipeline, uri: str) -> Version:
    tracker = pipeline.tracker
    if _is_registered(uri):
        found = list(filter(None, [registry.find_version(tracker, uri)]))
    else:
        found = registry.versions_of(tracker, SavedModel.open(Location.parse(uri)))
        found = [version for version in found if version.name == pipeline.settings.name] or found
    if not found:
        raise UserError(f"{uri} is not in the registry at {tracker.shown_uri}. Check its name, and --store.")
    if len(found) > 1:
        raise UserError(f"{uri} is registered as {' and '.join(version.uri for version in found)}. Pass one of those.")
    return found[0]


def fetch(pipeline: Pipeline, version: Version) -> SavedModel:
    """Into the store, once, where every worker can read it."""
    store, spec = pipeline.store, Spec("download", 1, inputs={"model": version.fingerprint})
    if not (artifact := store.find(spec)):
        draft = store.draft(spec)
        registry.download(pipeline.tracker, version, draft)
        if SavedModel.open(draft / registry.IN_DOWNLOAD).fingerprint != version.fingerprint:
            raise UserError(
                f"The files of {version.uri} are not the ones that were registered. Restore them in MLflow."
            )
        artifact = store.publish(spec, draft, {}, run_id="")
    return SavedModel.open(artifact.folder / registry.IN_DOWNLOAD)


def on_own_data(pipeline: Pipeline, model: SavedModel) -> Pipeline:
    """Where the settings name no data: the model's own, with its held-out share, tracked in its own experiment."""
    if pipeline.settings.data.source is not None:
        return pipeline
    card, given = model.card(), pipeline.settings.data.model_dump(exclude_unset=True, exclude_none=True)
    data = Data(**card["settings"]["data"] | {"source": card["data"]["source"]} | given)
    return Pipeline(
        pipeline.settings.model_copy(update={"data": data, "name": card["settings"]["name"]}), pipeline.store
    )


def _is_registered(uri: str) -> bool:
    return uri.startswith("models:/")
