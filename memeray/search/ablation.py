"""What an ablation's runs show on the held-out rows."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from operator import sub, truediv
from typing import Any

import numpy as np

from memeray.evaluation.calibrate import fit_calibration
from memeray.evaluation.estimates import Estimate, estimate_auroc, estimate_decisions, over_seeds
from memeray.evaluation.metrics import auroc, calibration_error, outcomes, score_table
from memeray.inference.calibration import margins

_COSTS = ("epochs", "seconds", "peak_memory_mb", "peak_gpu_memory_mb", "trainable_parameters", "total_parameters")
_DISTILLED = ("ungated", "gated", "pool")
_STEPS = {
    "The gate": ("gated", "ungated"),
    "DAPT": ("dapt", "bitfit"),
    "The earlier task's backbone": ("transfer", "bitfit"),
}


@dataclass(frozen=True)
class Scored:
    labels: np.ndarray
    logits: np.ndarray


@dataclass(frozen=True)
class Outcome:
    """Of one arm on one seed."""

    val: Scored
    held_out: Scored
    training: dict[str, Any] = field(default_factory=dict)
    """A student's `history` and costs."""

    @cached_property
    def scores(self) -> Any:
        calibration = fit_calibration(self.val.labels, self.val.logits)
        return score_table(self.held_out.labels, self.held_out.logits, calibration)

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        labels = self.held_out.labels
        area = estimate_auroc(labels, margins(self.held_out.logits))
        return {"auroc": area} | estimate_decisions(labels, self.scores["decision"].to_numpy())

    @cached_property
    def figures(self) -> dict[str, float]:
        error = calibration_error(outcomes(self.scores), self.scores["probability"].to_numpy())
        own = {"val_auroc": auroc(self.val.labels, margins(self.val.logits)), "calibration_error": error}
        return own | {name: self.training[name] for name in _COSTS if name in self.training}


def findings(runs: dict[str, list[Outcome]], chain: list[str], on_the_same_rows: bool) -> dict[str, Any]:
    """The `table`, the paired `gains` of each arm over each earlier one, and an `answer` in words.

    `chain` has every step of the settings, whether or not it was run.
    """
    table, gains = [], []
    for arm, own in runs.items():
        row = {name: over_seeds([run.estimates[name] for run in own], on_the_same_rows) for name in own[0].estimates}
        # Student's t knows of no bounds.
        row = {
            name: {part: min(max(value, 0.0), 1.0) for part, value in figure.items()} for name, figure in row.items()
        }
        table.append(
            {"arm": arm} | row | {name: np.mean([run.figures[name] for run in own]) for name in own[0].figures}
        )
    for baseline, arm in combinations(runs, 2):
        gain: dict[str, Any] = {"arm": arm, "baseline": baseline}
        for name in ("auroc", "f1"):
            new, old = ([run.estimates[name] for run in runs[own]] for own in (arm, baseline))
            gain[name] = over_seeds(list(map(sub, new, old)), on_the_same_rows)
            if all(own.resampled.all() and own.value for own in old):
                gain[f"{name}_kept"] = over_seeds(list(map(truediv, new, old)), on_the_same_rows)
        gains.append(gain)
    return {"answer": _answer(list(runs)[-1], chain, gains), "table": table, "gains": gains}


def _answer(last: str, chain: list[str], gains: list[dict[str, Any]]) -> str:
    by_pair = {(gain["arm"], gain["baseline"]): gain for gain in gains}
    undistilled = [arm for arm in chain if arm not in _DISTILLED][-1]
    steps = ({"Distillation": (last, undistilled)} if last in _DISTILLED else {}) | _STEPS
    sentences = [_change(subject, by_pair[pair]) for subject, pair in steps.items() if pair in by_pair]
    for baseline, whose in (("full", "full fine-tuning's"), ("teacher", "the teacher's")):
        if {"auroc_kept", "f1_kept"} <= (gain := by_pair.get((last, baseline), {})).keys():
            kept = f"{gain['auroc_kept']['mean']:.1%} of {whose} AUROC and {gain['f1_kept']['mean']:.1%} of its F1"
            sentences.append(f"The {last} student has {kept}.")
    return " ".join(sentences)


def _change(subject: str, gain: dict[str, Any]) -> str:
    mean, low, high = gain["auroc"].values()
    outcome = "helped" if low > 0 else "did harm" if high < 0 else "made no clear difference"
    return f"{subject} {outcome}: {mean:+.3f} AUROC (95% interval {low:+.3f} to {high:+.3f})."
