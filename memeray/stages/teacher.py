"""Teacher: its members fitted on frozen embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from memeray.config.settings import Settings
from memeray.data.examples import Examples
from memeray.data.preprocessing import Example
from memeray.progress import Report
from memeray.runtime.train import train_in_one_process
from memeray.stages.backbones import teacher_readers
from memeray.stages.ingest import labelled_rows
from memeray.stages.inputs import prepare_inputs
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location


@dataclass(frozen=True)
class Embeddings:
    """A `Feed` of every encoder's embeddings of `rows`."""

    rows: pd.DataFrame
    by_encoder: list[Examples]

    def __call__(self, batches: Sequence[np.ndarray]) -> Iterator[list[Example]]:
        for parts in zip(*(examples(batches) for examples in self.by_encoder), strict=True):
            yield [{name: value for part in row for name, value in part.items()} for row in zip(*parts, strict=True)]


def _embedding_artifacts(pipeline: Pipeline) -> list[Artifact]:
    return [prepare_inputs(pipeline, pipeline.settings.data.source, reader) for reader in teacher_readers(pipeline)]


def teacher_embeddings(pipeline: Pipeline) -> Embeddings:
    _, rows = labelled_rows(pipeline)
    return Embeddings(rows, [Examples.of(rows, artifact.folder) for artifact in _embedding_artifacts(pipeline)])


@once
def teacher(pipeline: Pipeline) -> Artifact:
    settings = pipeline.settings
    teacher_readers(pipeline)  # A model that cannot be had should fail before ingest, not after it.
    dataset, _ = labelled_rows(pipeline)
    upstream = _embedding_artifacts(pipeline)
    spec = Spec(
        "teacher",
        1,
        settings.pick("seed", "teacher", "data.holdout"),
        {artifact.spec.stage: artifact.key for artifact in upstream},
        settings.names("data.source", "teacher"),
    )

    def build(job: Job) -> dict[str, Any]:
        training = partial(_train, settings, teacher_embeddings(pipeline), len(dataset.shards.classes), job.folder)
        return train_in_one_process(training, job.cluster, job.report)

    return pipeline.make(spec, build, upstream)


def _train(settings: Settings, embeddings: Embeddings, classes: int, out: Location, report: Report) -> dict[str, Any]:
    from memeray.models.compute import Compute
    from memeray.training.classifier import Task
    from memeray.training.teacher import fit_teacher

    task, device = Task(embeddings.rows, embeddings, classes), Compute.find("float32").device
    fitted, figures = fit_teacher(task, settings.teacher, settings.seed, device, report)
    fitted.cpu().save(out)
    return figures
