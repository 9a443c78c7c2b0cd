"""The commands that use a model and train none. On an exported model, they need only its requirements."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from memeray.data.files import Folder, read_row_file
from memeray.data.rows import Meme
from memeray.data.source import Source
from memeray.errors import RowError, UserError
from memeray.inference.detector import Detector
from memeray.inference.output import predicted_rows, prepare_file, writer_for
from memeray.progress import Update, show_progress
from memeray.runtime.cluster import is_embedded
from memeray.runtime.process import keep_freed_memory
from memeray.stages.batch_predict import predict_on_cluster
from memeray.stages.pipeline import Pipeline
from memeray.stages.saved_models import data_for, open_model
from memeray.stages.sources import find_source, ocr_rule
from memeray.store.location import Location

Rows = list[dict[str, Any]]


def predict(
    pipeline: Pipeline, model: str, out: Location | None = None, image: str | None = None, text: str | None = None
) -> dict[str, Any]:
    """One post, or else every row of the data, each of which gives one row of `out`, in order."""
    saved, name = open_model(pipeline, model)
    if out is None:
        meme = _one_post(image, text)
        (prediction,) = Detector(saved.folder, **_options(pipeline)).predict([meme])
        if prediction.error:
            raise UserError(f"Cannot score the post: {prediction.error}.")
        return asdict(prediction)

    settings = pipeline.settings
    data = data_for(saved, settings.data) if settings.data.source else settings.data
    pipeline = pipeline.under(settings.model_copy(update={"name": name, "data": data}))
    source, write = find_source(pipeline, data.source, labelled=False), writer_for(out)
    if str(out) in source.annotations:
        raise UserError(f"{out} is where the dataset keeps a split. Write the predictions elsewhere.")
    rule = ocr_rule(pipeline, data.source, labelled=False, model_reads=bool(saved.description.ocr))
    options: dict[str, Any] = _options(pipeline) | {"ocr": rule or False}
    total, counts = sum(1 for _ in source.records(needs_unique_ids=False)), Counter(rows=0, errors=0)
    if total > settings.cluster.rows_in_process and (settings.cluster.workers or not is_embedded()):
        batches = predict_on_cluster(pipeline, saved, options, source)
    else:
        batches = _predict_here(Detector(saved.folder, **options), source, total)

    def counted(rows: Rows) -> Rows:
        counts.update(rows=len(rows), errors=sum(bool(row["error"]) for row in rows))
        return rows

    write(map(counted, batches))
    return {"out": str(out)} | counts


def explain(pipeline: Pipeline, model: str, out: Location, image: str | None, text: str | None) -> dict[str, Any]:
    from memeray.inference.explain import explain as explanation_of
    from memeray.reports.explanation import explanation_page

    saved, name = open_model(pipeline, model)
    meme = _one_post(image, text)
    prepare_file(out, (".html",))
    try:
        with show_progress("explain") as report:
            found = explanation_of(Detector(saved.folder, **_options(pipeline)), meme, report)
    except RowError as error:
        raise UserError(f"Cannot score the post: {error}.") from None
    out.write_bytes(explanation_page(found, name).encode())
    return {"report": str(out)} | asdict(found.prediction) | {"modalities": found.modalities}


def _one_post(image: str | None, text: str | None) -> Meme:
    if image is None:
        return Meme(None, text or "")
    file = Location.parse(image)
    if (content := read_row_file(Folder(file.parent), file.name)) is None:
        raise UserError(f"There is no file {file}. Name one picture with --image, or a folder with --data.")
    return Meme(content, text or "")


def _options(pipeline: Pipeline) -> dict[str, Any]:
    """For a `Detector`."""
    settings = pipeline.settings
    precision = settings.precision if "precision" in settings.model_fields_set else None
    return {"precision": precision, "batch_size": settings.cluster.micro_batch, "ocr": settings.data.ocr}


def _predict_here(detector: Detector, source: Source, total: int) -> Iterator[Rows]:
    keep_freed_memory()
    records, done = source.records(needs_unique_ids=False), 0
    with show_progress("predict") as report:
        while chunk := list(itertools.islice(records, detector.batch_size)):
            yield predicted_rows(detector, source.files, chunk)
            report(Update(done := done + len(chunk), total))
