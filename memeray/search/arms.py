"""An ablation's arms, and the queue in which their runs wait."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memeray.config.settings import Settings
from memeray.errors import UserError
from memeray.search.trials import NO_DISTILLATION, State, Trial, Values

TITLES = {
    "probe": "probe on the frozen encoder",
    "teacher": "teacher",
    "full": "full fine-tuning",
    "bitfit": "BitFit",
    "transfer": "+ the earlier task's backbone",
    "dapt": "+ DAPT",
    "ungated": "+ distillation, ungated",
    "gated": "+ the gate",
    "pool": "+ the unlabelled pool",
}


def arms(settings: Settings) -> dict[str, Values]:
    """From BitFit on, each turns one more of the given settings on. A step that they leave off has no arm."""
    distill = settings.distill
    plain = NO_DISTILLATION | {"student.start_from": None, "dapt.epochs": 0, "dapt.data": None}
    full = {"student.top_blocks": None, "student.learning_rate": settings.ablate.full_learning_rate}
    found = {"full": plain | full | {"student.tuning": "full"}}
    found["bitfit"] = values = plain | {"student.tuning": "bitfit", "distill.unlabelled": None, "distill.tau": 0.0}
    steps = {
        "transfer": ["student.start_from"],
        "dapt": ["dapt.epochs", "dapt.data"],
        "ungated": ["distill.weight"],
        "gated": ["distill.tau", "distill.weight"],
        "pool": ["distill.unlabelled", "distill.weight"],
    }
    for arm, keys in steps.items():
        if settings.value(keys[0]) and (distill.weight or "distill.weight" not in keys):
            found[arm] = values = values | {key: settings.value(key) for key in keys}
    wanted = [*(settings.ablate.arms or found)]
    if lacking := [arm for arm in wanted if arm not in found]:
        raise UserError(f"The arm {lacking[0]} needs {' and '.join(steps[lacking[0]])}. Set that, or leave it out.")
    return {arm: values for arm, values in found.items() if arm in wanted}


@dataclass
class Queue:
    """Every trial runs to its end, in the given order."""

    trials: list[Trial]
    on_change: Callable[[Trial, dict[str, Any]], None]
    """Given the trial, and what its last epoch gave."""

    def upcoming(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.state == "waiting"), None)

    def start(self, trial: Trial) -> None:
        self._record(trial, "running", {})

    def observe(self, trial: Trial, outcome: dict[str, Any]) -> bool:
        state: State = "failed" if "mistake" in outcome else "finished" if outcome["finished"] else "running"
        self._record(trial, state, outcome)
        return not trial.has_ended

    def crash(self, trial: Trial, cause: str) -> None:
        self._record(trial, "crashed", {"mistake": cause})

    def _record(self, trial: Trial, state: State, outcome: dict[str, Any]) -> None:
        trial.state, trial.error, trial.history = state, outcome.get("mistake"), outcome.get("history", trial.history)
        self.on_change(trial, outcome)
