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
from memeray.data.roles import TRAIN
from memeray.errors import UserError
from memeray.progress import Report
from memeray.runtime.train import train
from memeray.stages.backbones import teacher_readers
from memeray.stages.inputs import inputs_for
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.stages.rows import classes_of, role_settings, rows_of
from memeray.store.artifacts import Artifact, Spec, by_stage
from memeray.store.location import Location


@dataclass(frozen=True)
class Embeddings:
    """A `Feed` of every encoder's embeddings of `rows`."""

    rows: pd.DataFrame
    by_encoder: list[tuple[str, Examples]]
    """Each with the ending of its embeddings' names."""

    def __call__(self, batches: Sequence[np.ndarray]) -> Iterator[list[Example]]:
        for parts in zip(*(examples(batches) for _, examples in self.by_encoder), strict=True):
            joined: list[Example] = [{} for _ in parts[0]]
            for (ending, _), part in zip(self.by_encoder, parts, strict=True):
                for row, own in zip(joined, part, strict=True):
                    row.update({name + ending: value for name, value in own.items() if name != "tokens"})
            yield joined


@once
def teacher_embeddings(pipeline: Pipeline, role: str) -> tuple[list[Artifact], Embeddings]:
    made = [(ending, *inputs_for(pipeline, reader, role)) for ending, reader in teacher_readers(pipeline)]
    by_encoder = [(ending, examples) for ending, _, examples in made]
    return [artifact for _, artifact, _ in made], Embeddings(rows_of(pipeline, role), by_encoder)


@once
def teacher(pipeline: Pipeline) -> Artifact:
    settings = pipeline.settings
    if settings.teacher.soft_labels:
        raise UserError("teacher.soft_labels takes the teacher's place, so there is none to fit. Use `soft-labels`.")
    upstream, embeddings = teacher_embeddings(pipeline, TRAIN)
    spec = Spec(
        "teacher",
        2,
        settings.pick("seed", "teacher") | role_settings(pipeline),
        {stage: artifact.key for stage, artifact in by_stage(upstream).items()},
        settings.names("data.source", "teacher"),
    )

    def build(job: Job) -> dict[str, Any]:
        training = partial(_train, settings, embeddings, len(classes_of(pipeline)), job.folder)
        return train(training, job.cluster, job.report, most_workers=1)

    return pipeline.make(spec, build, upstream)


def _train(settings: Settings, embeddings: Embeddings, classes: int, out: Location, report: Report) -> dict[str, Any]:
    from memeray.models.compute import Compute
    from memeray.training.classifier import Task
    from memeray.training.teacher import fit_teacher

    task, device = Task(embeddings.rows, embeddings, classes), Compute.find("float32").device
    fitted, figures = fit_teacher(task, settings.teacher, settings.seed, device, report)
    fitted.cpu().save(out)
    return figures
