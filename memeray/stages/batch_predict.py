"""Predictions for many rows, on a pool of actors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from memeray.data.files import Files
from memeray.data.ocr import ocr_version
from memeray.data.source import Source
from memeray.inference.detector import Detector
from memeray.inference.output import SCHEMA, predicted_rows
from memeray.inference.saved import SavedModel
from memeray.runtime.batch import Work
from memeray.runtime.cluster import live_nodes
from memeray.runtime.planning import total
from memeray.stages.pipeline import Job, Pipeline
from memeray.stages.records import read_records, records_in_shards
from memeray.stages.sharing import require_shared
from memeray.store.artifacts import Spec
from memeray.store.location import Location


def predict_on_cluster(
    pipeline: Pipeline, model: SavedModel, options: dict[str, Any], source: Source
) -> Iterator[list[dict[str, Any]]]:
    """In the source's order. The store keeps each finished part, so that an interrupted job resumes."""

    def build(job: Job) -> dict[str, Any]:
        require_shared([model.folder, source.files.location])
        nodes = [node for node in live_nodes() if node.get("CPU")]
        if not (job.cluster.workers or job.cluster.gpus_per_worker or total(nodes, "GPU")):
            job.cluster = job.cluster.model_copy(update={"workers": max(1, len(nodes))})
        with records_in_shards(source, job.folder, needs_unique_ids=False) as rows_by_shard:
            work = Work(partial(_Predictor, model.folder, options, source.files, job.folder), has_model=True)
            return {"parts": list(job.map(work, rows_by_shard, _part))}

    inputs = {"model": model.fingerprint, "source": source.fingerprint()}
    settings = {"precision": options["precision"], "ocr": options["ocr"] and [options["ocr"], ocr_version()]}
    artifact = pipeline.make(Spec("predict", 1, settings, inputs), build)
    for shard in artifact.result["parts"]:
        yield (artifact.folder / _part(shard)).read_table().to_pylist()


def _part(shard: str) -> str:
    return f"{shard}.parquet"


class _Predictor:
    def __init__(self, model: Location, options: dict[str, Any], files: Files, folder: Location) -> None:
        self.detector, self.files, self.folder = Detector(model, **options), files, folder

    def __call__(self, shard: str) -> None:
        rows = predicted_rows(self.detector, self.files, read_records(self.folder, shard))
        (self.folder / _part(shard)).write_table(pa.Table.from_pylist(rows, SCHEMA))
