"""The promotion rule: whether held-out rows show a challenger to be fit, and better than the champion."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from memeray.config.settings import Promote
from memeray.data.slices import slices
from memeray.evaluation.estimates import estimate_auroc
from memeray.evaluation.metrics import RESAMPLES, auroc, calibration_error, interval, margins_in, outcomes

_FEWEST_IN_SLICE = 10


@dataclass(frozen=True)
class Gate:
    name: str
    passed: bool
    finding: str
    figures: dict[str, Any]


def judge(challenger: pd.DataFrame, champion: pd.DataFrame | None, columns: pd.DataFrame, rule: Promote) -> list[Gate]:
    """From two `score_table`s and the slice columns of the same rows. Promotion needs every gate to pass."""
    labels = challenger["label"].to_numpy()
    rows, rarer, each = len(labels), _rarest_class(challenger), max(1, rule.min_rows // 10)
    finding = f"{rows:,} unseen held-out memes, {rarer:,} of the rarer class; {rule.min_rows:,} and {each:,} are needed"
    gates = [Gate("rows", rows >= rule.min_rows and rarer >= each, finding, {"rows": rows, "rarer_class": rarer})]
    if not gates[0].passed:
        return gates

    area = auroc(labels, margins_in(challenger))
    gates.append(
        Gate("floor", area >= rule.min_auroc, f"AUROC {area:.3f}; the floor is {rule.min_auroc}", {"auroc": area})
    )
    error = calibration_error(outcomes(challenger), challenger["probability"].to_numpy())
    finding = f"calibration error {error:.3f}; the ceiling is {rule.max_calibration_error}"
    gates.append(Gate("calibration", error <= rule.max_calibration_error, finding, {"calibration_error": error}))
    if champion is not None:
        gain = auroc_gain(challenger, champion)
        finding = f"{_in_words(gain)} against the champion; the interval must lie above {rule.min_gain}"
        gates += [
            Gate("gain", gain["low"] > rule.min_gain, finding, gain),
            _slices(challenger, champion, columns, rule),
        ]
    return gates


def _rarest_class(scores: pd.DataFrame) -> int:
    """How many rows it has."""
    (classes,) = margins_in(scores).shape[1:] or (2,)
    return int(np.bincount(scores["label"], minlength=classes).min())


def auroc_gain(challenger: pd.DataFrame, champion: pd.DataFrame) -> dict[str, Any]:
    """With the 95% interval of a paired bootstrap."""
    labels = challenger["label"].to_numpy()
    gain = estimate_auroc(labels, margins_in(challenger)) - estimate_auroc(labels, margins_in(champion))
    low, high = interval(gain.resampled)
    return {"metric": "AUROC", "gain": gain.value, "low": low, "high": high}


def _accuracy_gain(challenger: pd.DataFrame, champion: pd.DataFrame) -> dict[str, Any]:
    new, old = ((scores["decision"] == scores["label"]).to_numpy(int) for scores in (challenger, champion))
    changes, counts = np.unique(new - old, return_counts=True)
    low, high = interval(
        np.random.default_rng(0).multinomial(len(new), counts / len(new), RESAMPLES) @ changes / len(new)
    )
    return {"metric": "accuracy", "gain": float(np.mean(new - old)), "low": low, "high": high}


def _slices(challenger: pd.DataFrame, champion: pd.DataFrame, columns: pd.DataFrame, rule: Promote) -> Gate:
    """Accuracy is compared as well as AUROC, which cannot see a whole slice's scores moving across the threshold."""
    compared = 0
    drops: list[dict[str, Any]] = []
    for name, value, own in slices(columns):
        if len(own) < _FEWEST_IN_SLICE:
            continue
        compared += 1
        new, old = challenger.iloc[own], champion.iloc[own]
        has_every_class = _rarest_class(new) >= _FEWEST_IN_SLICE
        for gain in (_accuracy_gain(new, old), *([auroc_gain(new, old)] if has_every_class else [])):
            if gain["gain"] < -rule.max_slice_drop and gain["high"] < 0:
                drops.append({"column": name[:100], "value": value[:100], "rows": len(own)} | gain)
    figures = {"columns": [name[:100] for name in columns][:20], "compared": compared, "drops": len(drops)}
    if not compared:
        return Gate("slices", True, "nothing was compared; report.slices names the columns to guard", figures)
    if not drops:
        return Gate(
            "slices",
            True,
            f"none of {compared} slices by {', '.join(columns)} clearly fell by more than {rule.max_slice_drop}",
            figures,
        )
    worst = min(drops, key=lambda drop: drop["gain"])
    return Gate(
        "slices", False, f"where {worst['column']!r} is {worst['value']!r}, {_in_words(worst)}", figures | worst
    )


def _in_words(gain: dict[str, Any]) -> str:
    return f"{gain['metric']} {gain['gain']:+.3f} ({gain['low']:+.3f} to {gain['high']:+.3f})"
