"""Inputs: each meme preprocessed, and run through the frozen part of its encoder, once.

For ViLT these are tokens and resized pixels; for a student with `top_blocks`, the activations under its tuned blocks;
for the teacher, embeddings.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa

from memeray.config.settings import Precision
from memeray.data.examples import Examples, in_batches, write_examples
from memeray.data.preprocessing import Example
from memeray.data.roles import HELD_OUT, validation_split
from memeray.data.rows import KEY
from memeray.models.encoders import Encoder
from memeray.runtime.batch import Work
from memeray.stages.backbones import Reader, student_encoder
from memeray.stages.decoding import Decoded, Decoder
from memeray.stages.ingest import ingest
from memeray.stages.ocr import shards_with_ocr
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.stages.rows import rows_of, source_of
from memeray.stages.sources import ocr_rule
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location


@once
def prepare_inputs(pipeline: Pipeline, uri: str | None, reader: Reader, split: str | None = None) -> Artifact:
    """For `split`, or else the whole training and validation splits, whatever `data.holdout` is."""
    dataset, encoder, settings = ingest(pipeline, uri), reader.encoder, pipeline.settings
    shards = shards_with_ocr(pipeline, uri, ocr_rule(pipeline, uri))

    def spec_for(encoder: Encoder) -> Spec:
        return Spec(
            _stage_name(encoder),
            1,
            asdict(encoder)
            | ({"precision": settings.precision} if encoder.has_frozen_part else {})
            | ({"split": split} if split else {}),
            {"data": shards.fingerprint, "backbone": reader.pretrained.revision},
            {"data.source": uri, "backbone": reader.pretrained.name},
        )

    def build(job: Job) -> dict[str, Any]:
        splits = [split] if split else list(filter(None, ["train", validation_split(dataset.index)]))
        rows = dataset.index[dataset.index["split"].isin(splits)]
        options = settings.precision, job.cluster.micro_batch, job.folder
        cut = student_encoder(settings.student)
        # A teacher on the student's own encoder need not run its lower blocks again.
        if cut.top_blocks and replace(cut, top_blocks=0) == encoder and (below := pipeline.store.find(spec_for(cut))):
            work = Work(partial(_Finisher, below.folder, replace(reader, encoder=cut), *options), has_model=True)
        else:
            decoder = partial(Decoder, shards, pd.DataFrame({"split": splits}), encoder, reader.pretrained.folder)
            work = Work(partial(_Writer, reader, *options), encoder.has_frozen_part, decoder)
        parts = job.map(work, rows.groupby("shard").size().to_dict(), _examples_file)
        index = pa.concat_tables(map(pa.table, parts.values()))
        (job.folder / "index.parquet").write_table(index)
        return {"rows": len(index), "bytes": int(index["size"].to_numpy().sum())}

    return pipeline.make(spec_for(encoder), build, [dataset.artifact])


def inputs_for(pipeline: Pipeline, reader: Reader, role: str) -> tuple[Artifact, Examples]:
    """Of `rows_of(role)`, in their order."""
    rows = rows_of(pipeline, role)
    test_split = {*rows["split"]} - {"train"} if role == HELD_OUT else ()
    artifact = prepare_inputs(pipeline, source_of(pipeline, role), reader, *test_split)
    return artifact, Examples.of(rows, artifact.folder)


def _stage_name(encoder: Encoder) -> str:
    if encoder.architecture == "text" and encoder.top_blocks == 0:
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
            # ViLT has no frozen part of its own, and is asked only for its embeddings.
            self.step = self.backbone.embeddings if reader.encoder.architecture == "vilt" else self.backbone.precompute

    def __call__(self, shard: str, decoded: Decoded) -> dict[str, list[Any]]:
        keys, examples = decoded
        if self.backbone is None:
            return keys | self.write(shard, examples)
        return keys | self.write(shard, self.computed(self.step, in_batches(examples, self.batch)))

    def write(self, shard: str, examples: Iterable[Example]) -> dict[str, list[Any]]:
        return write_examples(self.out, _examples_file(shard), examples).to_dict("list")

    def computed(
        self, step: Callable[[list[Example]], list[Example]], batches: Iterable[list[Example]]
    ) -> Iterator[Example]:
        for batch in batches:
            with self.compute.scoring():
                computed = step(batch)
            yield from computed


class _Finisher:
    """From stored activations to embeddings."""

    def __init__(self, activations: Location, reader: Reader, precision: Precision, batch: int, out: Location) -> None:
        self.activations, self.stored = activations, Examples.of(None, activations)
        self.rows_by_file = self.stored.index.groupby("file").indices
        self.writer = _Writer(reader, precision, batch, out)

    def __call__(self, shard: str) -> dict[str, list[Any]]:
        index, writer = self.stored.index, self.writer
        assert writer.backbone
        numbers = self.rows_by_file[str(self.activations / _examples_file(shard))]
        embeddings = writer.computed(writer.backbone.embeddings, self.stored(in_batches(numbers, writer.batch)))
        return index.iloc[numbers][KEY].to_dict("list") | writer.write(shard, embeddings)
