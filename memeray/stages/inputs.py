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
from memeray.models.encoders import Encoder
from memeray.runtime.batch import Work
from memeray.stages.backbones import Reader
from memeray.stages.decoding import Decoded, Decoder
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
        splits = [split] if split else list(filter(None, ["train", validation_split(dataset.index)]))
        rows = dataset.index[dataset.index["split"].isin(splits)]
        work = Work(
            partial(_Writer, reader, settings.precision, job.cluster.micro_batch, job.folder),
            has_model=encoder.has_frozen_part,
            make_decoder=partial(
                Decoder, dataset.shards, pd.DataFrame({"split": splits}), encoder, reader.pretrained.folder
            ),
        )
        parts = job.map(work, rows.groupby("shard").size().to_dict(), _examples_file)
        index = pa.concat_tables(map(pa.table, parts.values()))
        (job.folder / "index.parquet").write_table(index)
        return {"rows": len(index), "bytes": int(index["size"].to_numpy().sum())}

    return pipeline.make(spec, build, [dataset.artifact])


def _stage_name(encoder: Encoder) -> str:
    if encoder.architecture == "text":
        return "text-embeddings"
    return {None: "inputs", 0: "embeddings"}.get(encoder.top_blocks, "activations")


def _examples_file(shard: str) -> str:
    return shard.rpartition("/")[2].replace(".parquet", ".examples")


class _Writer:
    def __init__(self, reader: Reader, precision: Precision, batch: int, out: Location) -> None:
        self.batch, self.out, self.backbone = batch, out, None
        if reader.encoder.has_frozen_part:
            from memeray.models.compute import Compute

            self.compute = Compute.find(precision)
            self.backbone = self.compute.place(reader.encoder.load(reader.pretrained.folder()).requires_grad_(False))

    def __call__(self, shard: str, decoded: Decoded) -> dict[str, list[Any]]:
        keys, examples = decoded
        return keys | write_examples(self.out, _examples_file(shard), self._precomputed(examples)).to_dict("list")

    def _precomputed(self, examples: list[Example]) -> Iterator[Example]:
        if self.backbone is None:
            yield from examples
            return
        for start in range(0, len(examples), self.batch):
            with self.compute.scoring():
                batch = self.backbone.precompute(examples[start : start + self.batch])
            yield from batch
