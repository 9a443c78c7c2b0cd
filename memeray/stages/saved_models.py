"""From a `--model` argument to a saved model, and to the data that it is judged on."""

from memeray.config.settings import Data
from memeray.data.labels import Labels, is_a_no
from memeray.data.recognise import with_columns_of
from memeray.errors import UserError
from memeray.inference.saved import SavedModel
from memeray.stages.pipeline import Pipeline, once
from memeray.stages.sources import find_source, full_name
from memeray.store.artifacts import Spec
from memeray.store.location import Location
from memeray.tracking import registry
from memeray.tracking.registry import Version


def open_model(pipeline: Pipeline, uri: str, needs_backbone: bool = True) -> tuple[SavedModel, str]:
    """With the name that it goes by."""
    if _is_registered(uri):
        version = open_version(pipeline, uri)
        return fetch(pipeline, version), version.name
    model = SavedModel.open(Location.parse(uri), needs_backbone)
    return model, model.card()["settings"]["name"]


@once
def starting_model(pipeline: Pipeline) -> SavedModel | None:
    student = pipeline.settings.student
    if not student.start_from:
        return None
    model, _ = open_model(pipeline, student.start_from)
    if model.description.exported:
        raise UserError("student.start_from names an export, which cannot be tuned. Name the model that it came from.")
    if (own := model.description.encoder.architecture) != student.architecture:
        raise UserError(f"student.start_from names a {own} model, but this recipe trains a {student.architecture} one.")
    return model


def open_version(pipeline: Pipeline, uri: str) -> Version:
    tracker = pipeline.tracker
    if _is_registered(uri):
        found = list(filter(None, [registry.find_version(tracker, uri)]))
    else:
        found = registry.versions_of(tracker, SavedModel.open(Location.parse(uri)))
        found = [version for version in found if version.name == pipeline.settings.name] or found
    if not found:
        names = ", ".join(model.name for model in tracker.client.search_registered_models(max_results=20))
        raise UserError(
            f"{uri} is not in the registry at {tracker.shown_uri}, which has: {names or 'nothing'}. "
            "Name the model with --model or --recipe, and check --store."
        )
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


def for_judging(pipeline: Pipeline, model: SavedModel, name: str) -> Pipeline:
    """Tracked in the model's own experiment, and with its own precision and data where the settings name none."""
    settings, card = pipeline.settings, model.card()
    own = {"name": name}
    if "precision" not in settings.model_fields_set:
        own["precision"] = card["settings"]["precision"]
    pipeline = pipeline.under(settings.model_copy(update=own | {"data": data_for(model, settings.data)}))
    trained_on, data = _own_data(model).positive, pipeline.settings.data
    is_reversed = trained_on and not data.positive and is_a_no(trained_on)
    if is_reversed and find_source(pipeline, data.source).notes.get("labels", {}).keys() == set(Labels().classes):
        raise UserError(
            f"The model was trained with data.positive={','.join(trained_on or ())}. Give it for this data too."
        )
    return pipeline


def data_for(model: SavedModel, given: Data) -> Data:
    """Its own data is read as it was in training, and other data from the same columns, if it has them."""
    own = _own_data(model)
    # What the model has seen is known by fingerprints, which a picture changes.
    seeing = {"pictures": own.reads_pictures}
    if given.source is None or full_name(given.source) == own.source:
        relabelled = {"positive": None, "classes": None} if given.positive or given.classes else {}
        return own.model_copy(update=relabelled | given.model_dump(exclude_unset=True, exclude_none=True) | seeing)
    given = given.model_copy(update=seeing)
    if len(classes := model.description.classes) > 2 and not (given.classes or given.positive):
        # Other data may lack a class, which would give the rest other numbers.
        given = given.model_copy(update={"classes": classes})
    return with_columns_of(own, given, full_name(given.source))


def _own_data(model: SavedModel) -> Data:
    """What it was last calibrated on."""
    if "calibration" in (card := model.card()):
        return Data(**card["calibration"]["data"])
    return Data(**card["settings"]["data"] | {name: card["data"].get(name) for name in ("source", "images")})


def _is_registered(uri: str) -> bool:
    return uri.startswith("models:/")
