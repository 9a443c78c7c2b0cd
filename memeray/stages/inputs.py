"""Inputs: each meme preprocessed, and run through the frozen part of its encoder, once.

For ViLT these are tokens and resized pixels; for a dual-encoder student, the activations under its tuned blocks; for
the teacher, embeddings.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa

from memeray.config.settings import Precision
from memeray.data.examples import write_examples
from memeray.data.preprocessing import Example
from memeray.data.roles import validation_split
from memeray.data.rows import KEY, Meme, memes_in
from memeray.data.shards import Shards
from memeray.models.encoders import Encoder
from memeray.stages.backbones import Reader
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location


@once
def prepare_inputs(pipeline: Pipeline, uri: str | None, reader: Reader, split: str | None = None) -> Artifact:
    """For `split`, or else the whole training and validation splits, whatever `data.holdout` is."""
    dataset, encoder, settings = ingest(pipeline, uri), reader.encoder, pipeline.settings
    spec = Spec(
        _stage_name(encoder),
        1,
        encoder.settings()
        | ({"precision": settings.precision} if encoder.has_frozen_part else {})
        | ({"split": split} if split else {}),
        {"data": dataset.shards.fingerprint, "backbone": reader.pretrained.revision},
        {"data.source": uri, "backbone": reader.pretrained.name},
    )

    def build(job: Job) -> dict[str, Any]:
        splits: list[str | None] = [split] if split else ["train", validation_split(dataset.index)]
        rows = dataset.index[dataset.index["split"].isin(splits)]
        batch = settings.cluster.micro_batch
        make_work = partial(_Preparer, dataset.shards, splits, reader, settings.precision, batch, job.folder)
        pool = pipeline.resources if encoder.has_frozen_part else None
        parts = job.map(make_work, rows.groupby("shard").size().to_dict(), pool)
        index = pa.concat_tables(map(pa.table, parts.values()))
        (job.folder / "index.parquet").write_table(index)
        return {"rows": len(index), "bytes": int(index["size"].to_numpy().sum())}

    return pipeline.make(spec, build, [dataset.artifact])


def _stage_name(encoder: Encoder) -> str:
    if encoder.architecture == "text":
        return "text-embeddings"
    return {None: "inputs", 0: "embeddings"}.get(encoder.top_blocks, "activations")


class _Preparer:
    def __init__(
        self, shards: Shards, splits: list[str | None], reader: Reader, precision: Precision, batch: int, out: Location
    ) -> None:
        self.shards, self.splits, self.batch, self.out = shards, splits, batch, out
        folder = reader.pretrained.folder()
        self.preprocess = reader.encoder.preprocessor(folder)
        self.backbone = None
        if reader.encoder.has_frozen_part:
            from memeray.models.compute import Compute

            self.compute = Compute.find(precision)
            self.backbone = self.compute.place(reader.encoder.load(folder).requires_grad_(False))

    def __call__(self, shard: str) -> dict[str, list[Any]]:
        table = self.shards.read(shard)
        table = table.filter(table["split"].to_pandas().isin(self.splits).to_numpy())
        name = shard.rpartition("/")[2].replace(".parquet", ".examples")
        entries = write_examples(self.out, name, self._examples(memes_in(table)))
        return pd.concat([table.select(KEY).to_pandas(), entries], axis=1).to_dict("list")

    def _examples(self, memes: list[Meme]) -> Iterator[Example]:
        for start in range(0, len(memes), self.batch):
            examples = [self.preprocess(meme) for meme in memes[start : start + self.batch]]
            if self.backbone is not None:
                with self.compute.scoring():
                    examples = self.backbone.precompute(examples)
            yield from examples
