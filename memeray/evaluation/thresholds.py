"""A threshold for a wanted precision or false-positive rate, and what it gives on the rows that chose it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from memeray.errors import Refusal


@dataclass(frozen=True)
class Aim:
    """One of the two."""

    precision: float | None = None
    false_positive_rate: float | None = None


def threshold_for(aim: Aim, labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The lowest that meets the aim with one more false alarm than these rows give, as it is fitted to their luck."""
    scores, places = np.unique(probabilities, return_inverse=True)
    harmless, harmful = (np.bincount(places, labels == label)[::-1].cumsum()[::-1] for label in (0, 1))
    if aim.precision:
        reached = harmful / (harmful + harmless + 1)
        meets, best = reached >= aim.precision, f"a precision of {reached.max():.3f}"
    else:
        reached = np.where(harmful > 0, (harmless + 1) / (harmless[0] + 1), 1)
        meets, best = reached <= aim.false_positive_rate, f"a false-positive rate of {reached.min():.3f}"
    if not meets.any():
        raise Refusal(f"The best that these {len(labels):,} rows can vouch for is {best}. Ask for less, or label more.")
    lowest = np.argmax(meets)
    # Just under that score, so that rounding cannot move its row across.
    return float(max(scores[lowest] * (1 - 1e-4), (scores[lowest] + scores[:lowest].max(initial=0)) / 2))


def rates(labels: np.ndarray, decisions: np.ndarray) -> dict[str, Any]:
    """Of two classes. Each has its 95% interval, by Clopper and Pearson."""
    figures = {}
    for name, hits in (
        ("precision", labels[decisions == 1]),
        ("recall", decisions[labels == 1]),
        ("false_positive_rate", decisions[labels == 0]),
    ):
        test = stats.binomtest(int(hits.sum()), len(hits))
        low, high = test.proportion_ci()
        figures[name] = {"value": float(test.statistic), "low": float(low), "high": float(high)}
    return figures
