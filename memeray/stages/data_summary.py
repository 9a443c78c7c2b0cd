"""What ingest found, and what the settings will make of it."""

from typing import Any

from memeray.data.preprocessing import Preprocessor
from memeray.data.roles import HELD_OUT, TRAIN, VAL
from memeray.data.rows import Meme
from memeray.data.shards import Shards
from memeray.errors import UserError
from memeray.progress import say
from memeray.stages.backbones import student_preprocessor
from memeray.stages.ingest import ingest
from memeray.stages.ocr import shards_with_ocr
from memeray.stages.pipeline import Pipeline
from memeray.stages.rows import task_rows
from memeray.stages.sources import ocr_rule

_SAMPLED_SHARDS = 20


def data_summary(pipeline: Pipeline) -> dict[str, Any]:
    data = pipeline.settings.data
    rule = ocr_rule(pipeline, data.source)
    dataset, shards = ingest(pipeline, data.source), shards_with_ocr(pipeline, data.source, rule)
    result, roles = dataset.artifact.result, task_rows(pipeline)["role"]
    try:
        cut = _text_cut(shards, dataset.index["shard"].unique().tolist(), student_preprocessor(pipeline))
    except UserError as error:
        say(f"ingest: how much text is cut is not known. {error}")
        cut = None
    counts = {role: int((roles == role).sum()) for role in (TRAIN, VAL, HELD_OUT)}
    found = {"uri": str(dataset.artifact.folder), "splits": result["splits"], "rejected": result["rejected"]}
    return found | result["summary"] | {"roles": counts, "text_cut": cut}


def _text_cut(shards: Shards, names: list[str], preprocessor: Preprocessor) -> dict[str, float]:
    sample = names[:: -(-len(names) // _SAMPLED_SHARDS)]
    cuts = [
        preprocessor.cuts(Meme(None, **row))
        for name in sample
        for row in shards.read(name, ["caption", "ocr"]).to_pylist()
    ]
    return {"share": sum(cuts) / len(cuts), "at_tokens": preprocessor.max_tokens, "rows_sampled": len(cuts)}
