"""Promote: a challenger and the champion on the same unseen rows, and the alias moved only if every gate passes."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from memeray.data.roles import HELD_OUT
from memeray.data.shards import positions
from memeray.data.slices import slice_columns
from memeray.inference.saved import SavedModel
from memeray.stages.evaluate import evaluate, scores_of
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Pipeline
from memeray.stages.saved_models import fetch, on_own_data, open_version
from memeray.tracking.champions import champion_of, crown, record_decision


def promote(pipeline: Pipeline, uri: str | None) -> dict[str, Any]:
    from memeray.evaluation.promotion import judge

    challenger = open_version(pipeline, uri or f"models:/{pipeline.settings.name}@challenger")
    champion = champion_of(pipeline.tracker, challenger.name)
    if champion == challenger:
        return {"promoted": False, "reason": f"{champion.uri} is the champion already.", "champion": champion.uri}

    models = [fetch(pipeline, version) for version in (challenger, champion) if version]
    pipeline = on_own_data(pipeline, models[0])
    settings, shards = pipeline.settings, ingest(pipeline, pipeline.settings.data.source).shards
    new, *old = _unseen_scores(pipeline, models)
    columns = slice_columns(shards, new, settings.report.slices) if old and len(new) else pd.DataFrame()
    gates = judge(new, old[0] if old else None, columns, settings.promote)

    failed = [gate for gate in gates if not gate.passed]
    deciding = failed or [gate for gate in gates if gate.name == ("gain" if champion else "floor")]
    reason = f"{'Refused' if failed else 'Promoted'}: {'. '.join(gate.finding for gate in deciding)}."
    evidence = {
        "gates": list(map(asdict, gates)),
        "compared_with": champion and champion.uri,
        "data": {"source": settings.data.source, "fingerprint": shards.fingerprint},
        "rule": settings.promote.model_dump(),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    if not failed:
        crown(pipeline.tracker, challenger, champion)
    record_decision(pipeline.tracker, challenger, not failed, reason, evidence)
    reigning = champion if failed else challenger
    output = {"promoted": not failed, "reason": reason, "model": challenger.uri, "gates": evidence["gates"]}
    return output | ({"champion": reigning.uri} if reigning else {})


def _unseen_scores(pipeline: Pipeline, models: list[SavedModel]) -> list[pd.DataFrame]:
    """Each model's scores of the same held-out memes: one copy of each, and none that any of the models has seen."""
    scores = [scores_of(evaluate(pipeline, model)) for model in models]
    seen = pd.concat(model.seen()["fingerprint"] for model in models)
    rows = scores[0][(scores[0]["role"] == HELD_OUT) & ~scores[0]["fingerprint"].isin(seen)]
    rows = rows.drop_duplicates(["fingerprint", "label"])
    return [own.iloc[positions(rows, own)].reset_index(drop=True) for own in scores]
