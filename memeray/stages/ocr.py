"""OCR: the words on each picture that came without them, kept beside the shards."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import pyarrow as pa

from memeray.data.ocr import Ocr, OcrRule, needs_ocr, ocr_version
from memeray.data.rows import memes_in
from memeray.data.shards import Shards
from memeray.runtime.batch import Work
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.store.artifacts import Spec
from memeray.store.location import Location


@once
def shards_with_ocr(pipeline: Pipeline, uri: str | None, rule: OcrRule | None) -> Shards:
    """Rows keep their fingerprints, so that OCR moves none of them to another role."""
    dataset = ingest(pipeline, uri)
    shards = dataset.shards
    if rule is None:
        return shards

    def build(job: Job) -> dict[str, Any]:
        work = partial(_read_shard, shards, rule, job.folder)
        parts = job.map(Work(lambda: work), dataset.index.groupby("shard").size().to_dict(), str)
        return {"pictures_read": sum(parts.values())}

    inputs = {"data": shards.fingerprint, "rapidocr": ocr_version()}
    artifact = pipeline.make(Spec("ocr", 1, {"rule": rule}, inputs, {"data.source": uri}), build, [dataset.artifact])
    return replace(shards, fingerprint=artifact.key, ocr=artifact.folder)


@cache
def _ocr(rule: OcrRule) -> Ocr:
    return Ocr(rule, threads=1)


def _read_shard(shards: Shards, rule: OcrRule, out: Location, shard: str) -> int:
    memes = memes_in(shards.read(shard))
    (out / shard).write_table(pa.table({"ocr": [_ocr(rule)(meme).ocr for meme in memes]}))
    return sum(needs_ocr(meme, rule) for meme in memes)
