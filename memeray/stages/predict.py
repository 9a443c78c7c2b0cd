"""Predict: a saved model on every row of a dataset, in this process."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from memeray.data.source import load_memes
from memeray.errors import RowError, UserError
from memeray.inference.output import writer_for
from memeray.inference.saved import SavedModel
from memeray.progress import Update, show_progress
from memeray.stages.ingest import find_source
from memeray.stages.pipeline import Pipeline
from memeray.stages.saved_models import data_for
from memeray.store.location import Location


def predict(pipeline: Pipeline, model: SavedModel, out: Location) -> dict[str, int]:
    """Every row gives one row of `out`, in order. Returns how many, and how many could not be read."""
    settings = pipeline.settings
    if settings.data.source:
        pipeline = pipeline.under(settings.model_copy(update={"data": data_for(model, settings.data)}))
    source, write = find_source(pipeline, settings.data.source, labelled=False), writer_for(out)
    if str(out) in source.annotations:
        raise UserError(f"{out} is where the dataset keeps a split. Write the predictions elsewhere.")
    # Only now, so that a wrong argument does not wait for torch.
    from memeray.inference.detector import Detector
    from memeray.models.compute import keep_freed_memory

    keep_freed_memory()
    detector = Detector(model.folder, settings.precision, settings.cluster.micro_batch)
    total, counts = sum(1 for _ in source.records()), Counter(rows=0, errors=0)

    def batches() -> Iterator[list[dict[str, Any]]]:
        records = source.records()
        with show_progress("predict") as report:
            while chunk := list(itertools.islice(records, detector.batch_size)):
                memes = zip(chunk, load_memes(source.files, chunk), strict=True)
                predictions = detector.predict(
                    [RowError(f"{own.origin}: {meme}") if isinstance(meme, RowError) else meme for own, meme in memes]
                )
                counts.update(rows=len(chunk), errors=sum(bool(prediction.error) for prediction in predictions))
                report(Update(counts["rows"], total))
                pairs = zip(chunk, predictions, strict=True)
                yield [{"id": record.id, **asdict(prediction), "split": record.split} for record, prediction in pairs]

    write(batches())
    return dict(counts)
