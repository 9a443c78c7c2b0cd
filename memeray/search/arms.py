"""An ablation's arms, and the queue in which their runs wait."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memeray.config.settings import Settings
from memeray.errors import UserError
from memeray.search.trials import NO_DISTILLATION, State, Trial, Values

_TITLES = {
    "probe": "probe",
    "teacher": "teacher",
    "full": "full fine-tuning",
    "bitfit": "BitFit",
    "transfer": "+ transfer",
    "dapt": "+ DAPT",
    "ungated": "+ distillation",
    "gated": "+ the gate",
    "pool": "+ the pool",
}
_STEPS = {
    "transfer": ["student.start_from"],
    "dapt": ["dapt.epochs", "dapt.data"],
    "ungated": ["distill.weight"],
    "gated": ["distill.tau", "distill.weight"],
    "pool": ["distill.unlabelled", "distill.weight"],
}


def chain(settings: Settings) -> dict[str, Values]:
    """From BitFit on, each turns one more of the given settings on. A step that they leave off has no arm."""
    distill = settings.distill
    plain = NO_DISTILLATION | {"student.start_from": None, "dapt.epochs": 0, "dapt.data": None}
    full = {"student.top_blocks": None, "student.learning_rate": settings.ablate.full_learning_rate}
    found: dict[str, Values] = {"full": plain | full | {"student.tuning": "full", "student.patch_drop": 0.0}}
    found["bitfit"] = values = plain | {"student.tuning": "bitfit", "distill.unlabelled": None, "distill.tau": 0.0}
    for arm, keys in _STEPS.items():
        if settings.value(keys[0]) and (distill.weight or "distill.weight" not in keys):
            found[arm] = values = values | {key: settings.value(key) for key in keys}
    return found


def arms(settings: Settings) -> dict[str, Values]:
    """Those of the chain that are asked for."""
    found = chain(settings)
    wanted = [*(settings.ablate.arms or found)]
    if lacking := [arm for arm in wanted if arm not in found]:
        raise UserError(f"The arm {lacking[0]} needs {' and '.join(_STEPS[lacking[0]])}. Set that, or leave it out.")
    return {arm: values for arm, values in found.items() if arm in wanted}


def titles(settings: Settings) -> dict[str, str]:
    """An arm's names the steps before it that have no row of their own."""
    found, skipped, shown = dict(_TITLES), "", arms(settings)
    for arm in (arm for arm in chain(settings) if arm != "full"):
        found[arm] = f"{skipped} {_TITLES[arm]}".strip()
        skipped = "" if arm in shown else found[arm]
    return found


@dataclass
class Queue:
    """Every trial runs to its end at one step, in the given order."""

    trials: list[Trial]
    on_change: Callable[[Trial, dict[str, Any]], None]
    """Given the trial, and what it gave."""

    def upcoming(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.state == "waiting"), None)

    def start(self, trial: Trial) -> None:
        self._record(trial, "running", {})

    def observe(self, trial: Trial, outcome: dict[str, Any]) -> bool:
        self._record(trial, "failed" if "mistake" in outcome else "finished", outcome)
        return False

    def crash(self, trial: Trial, cause: str) -> None:
        self._record(trial, "crashed", {"mistake": cause})

    def _record(self, trial: Trial, state: State, outcome: dict[str, Any]) -> None:
        trial.state, trial.error, trial.history = state, outcome.get("mistake"), outcome.get("history", trial.history)
        self.on_change(trial, outcome)
