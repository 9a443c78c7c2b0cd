"""Promote: a challenger and the champion on the same unseen rows, and the alias moved only if every gate passes."""

from dataclasses import asdict
from typing import Any

import pandas as pd

from memeray.data.roles import HELD_OUT
from memeray.data.shards import positions
from memeray.data.slices import slice_columns
from memeray.inference.saved import SavedModel
from memeray.stages.evaluate import evaluate, scores_of
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Pipeline
from memeray.stages.saved_models import fetch, for_judging, open_version
from memeray.stages.sources import full_name
from memeray.tracking.champions import champion_of, crown, record_decision
from memeray.tracking.registry import Version


def promote(pipeline: Pipeline, uri: str | None) -> dict[str, Any]:
    from memeray.evaluation.promotion import judge

    challenger = open_version(pipeline, uri or f"models:/{pipeline.settings.name}@challenger")
    champion = champion_of(pipeline.tracker, challenger.name)
    if champion == challenger:
        return _output(False, f"{champion.uri} is the champion already.", challenger, champion, [])

    models = [fetch(pipeline, version) for version in (challenger, champion) if version]
    pipeline = for_judging(pipeline, models[0], challenger.name)
    settings, shards = pipeline.settings, ingest(pipeline, pipeline.settings.data.source).shards
    scores = [scores_of(evaluate(pipeline, model)) for model in models]
    rows, counts = _unseen_rows(scores[0], models)
    new, *old = (own.iloc[positions(rows, own)].reset_index(drop=True) for own in scores)
    columns = slice_columns(shards, new, settings.report.slices) if len(new) else pd.DataFrame()
    gates = judge(new, old[0] if old else None, columns, settings.promote)

    failed = [gate for gate in gates if not gate.passed]
    deciding = failed or [gate for gate in gates if gate.name == ("gain" if champion else "floor")]
    reason = f"{'Refused' if failed else 'Promoted'}: {'; '.join(gate.finding for gate in deciding)}."
    if not gates[0].passed:
        reason += (
            " Of the data's {held_out:,} held-out rows, a model has seen {seen:,} and {repeated:,} are repeats."
            " Put new memes in its test split."
        ).format(**counts)
    evidence = {
        "gates": list(map(asdict, gates)),
        "compared_with": champion and champion.uri,
        "data": {"source": full_name(settings.data.source), "fingerprint": shards.fingerprint} | counts,
        "rule": settings.promote.model_dump(),
    }
    if not failed:
        crown(pipeline.tracker, challenger, champion)
    record_decision(pipeline.tracker, challenger, "refused" if failed else "promoted", reason, evidence)
    return _output(not failed, reason, challenger, champion if failed else challenger, evidence["gates"])


def _output(promoted: bool, reason: str, model: Version, champion: Version | None, gates: Any) -> dict[str, Any]:
    reigning = champion and champion.uri
    return {"promoted": promoted, "reason": reason, "model": model.uri, "gates": gates, "champion": reigning}


def _unseen_rows(scores: pd.DataFrame, models: list[SavedModel]) -> tuple[pd.DataFrame, dict[str, int]]:
    """One copy of each held-out meme that none of the models has seen, and counts of what that leaves out."""
    held_out = scores[scores["role"] == HELD_OUT]
    unseen = held_out[~held_out["fingerprint"].isin(pd.concat(model.seen()["fingerprint"] for model in models))]
    rows = unseen.drop_duplicates(["fingerprint", "label"])
    return rows, {"held_out": len(held_out), "seen": len(held_out) - len(unseen), "repeated": len(unseen) - len(rows)}
