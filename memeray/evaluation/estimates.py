"""Figures with their bootstrap resamples, which can be subtracted and divided in pairs, and averaged over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy import stats

from memeray.evaluation.metrics import RESAMPLES, auroc, interval, resampled_aurocs, resamples


@dataclass(frozen=True)
class Estimate:
    value: float
    resampled: np.ndarray

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.resampled - other.resampled)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value / other.value, self.resampled / other.resampled)


def estimate_auroc(labels: np.ndarray, margins: np.ndarray) -> Estimate:
    return Estimate(auroc(labels, margins), resampled_aurocs(labels, margins))


def estimate_decisions(labels: np.ndarray, decisions: np.ndarray) -> dict[str, Estimate]:
    """`f1` and `accuracy`, for labels in which every class occurs."""
    classes = labels.max() + 1
    cells, draws = labels * classes + decisions, chain([np.ones(len(labels))], resamples(labels))
    tables = np.array([np.bincount(cells, counts, classes**2) for counts in draws]).reshape(-1, classes, classes)
    right = tables.diagonal(axis1=1, axis2=2)
    f1 = 2 * right / (tables.sum(axis=1) + tables.sum(axis=2))
    figures = {"f1": f1[:, 1] if classes == 2 else f1.mean(axis=1), "accuracy": right.sum(axis=1) / len(labels)}
    return {name: Estimate(float(own[0]), own[1:]) for name, own in figures.items()}


def over_seeds(estimates: Sequence[Estimate], on_the_same_rows: bool = True) -> dict[str, float]:
    """The `mean`, and a 95% interval that covers the rows by the bootstrap, and the seeds by Student's t."""
    values = np.array([own.value for own in estimates])
    by_rows = np.mean([own.resampled for own in estimates], axis=0)
    by_seeds = stats.sem(values) * stats.t.ppf((np.arange(RESAMPLES) + 0.5) / RESAMPLES, len(values) - 1)
    if on_the_same_rows:
        low, high = interval(by_rows + by_seeds)
    else:
        # The spread between folds holds that of their rows, but few folds may agree by chance.
        bounds = (*interval(by_rows), *interval(values.mean() + by_seeds))
        low, high = min(bounds), max(bounds)
    return {"mean": float(values.mean()), "low": low, "high": high}
