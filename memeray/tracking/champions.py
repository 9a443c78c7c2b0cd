"""The `champion` alias: moving it, the record of why, and moving it back."""

import json
from datetime import UTC, datetime
from typing import Any

from memeray.errors import UserError
from memeray.tracking.registry import Version, find_version
from memeray.tracking.tracker import Tracker

_FORMER = "memeray.former_champions"


def champion_of(tracker: Tracker, name: str) -> Version | None:
    return find_version(tracker, f"models:/{name}@champion")


def record_decision(tracker: Tracker, version: Version, decision: str, reason: str, evidence: dict[str, Any]) -> None:
    """Each decision keeps a tag of its own, so that a later one erases no evidence."""
    time = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
    record = json.dumps({"decision": decision, "reason": reason} | evidence)
    for key, value in {time: record, "decision": decision, "reason": reason}.items():
        tracker.client.set_model_version_tag(version.name, version.number, f"memeray.promotion.{key}", value)


def crown(tracker: Tracker, version: Version, beaten: Version | None) -> None:
    client = tracker.client
    # MLflow cannot move an alias on a condition. The lock covers jobs that share a store; for others the gap is short.
    with tracker.lock():
        if champion_of(tracker, version.name) != beaten:
            raise UserError(f"The champion of {version.name} changed during the comparison. Run promote again.")
        # Written first: interrupted here, the list merely ends in the current champion, which `roll_back` skips.
        if beaten:
            _set_former(tracker, version.name, [*_former(tracker, version.name), beaten.number])
        client.set_registered_model_alias(version.name, "champion", version.number)


def roll_back(tracker: Tracker, name: str) -> tuple[Version, Version]:
    """The deposed champion and the restored one. Each call goes one promotion further back."""
    if (current := champion_of(tracker, name)) is None:
        raise UserError(f"{name} has no champion to roll back. Name the registered model with name=NAME or --recipe.")
    former = _former(tracker, name)
    while former:
        restored = find_version(tracker, f"models:/{name}/{former.pop()}")
        if restored and restored != current:
            tracker.client.set_registered_model_alias(name, "champion", restored.number)
            _set_former(tracker, name, former)
            # Left as the challenger, it would be crowned again by the next scheduled `promote`.
            if find_version(tracker, f"models:/{name}@challenger") == current:
                tracker.client.delete_registered_model_alias(name, "challenger")
            reason = f"Rolled back from {current.uri} to {restored.uri}."
            record_decision(tracker, current, "rolled back", reason, {})
            record_decision(tracker, restored, "restored", reason, {})
            return current, restored
    raise UserError(f"{name} had no champion before version {current.number}, or it was deleted. Nothing was changed.")


def _former(tracker: Tracker, name: str) -> list[str]:
    return json.loads(tracker.client.get_registered_model(name).tags.get(_FORMER, "[]"))


def _set_former(tracker: Tracker, name: str, numbers: list[str]) -> None:
    tracker.client.set_registered_model_tag(name, _FORMER, json.dumps(numbers))
