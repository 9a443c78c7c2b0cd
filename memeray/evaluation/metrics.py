"""The figures that describe a detector on a set of rows."""

import numpy as np
from sklearn import metrics

from memeray.inference.calibration import Calibration, margins

_RESAMPLES = 2000
_CALIBRATION_BINS = 10


def auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    return float(metrics.roc_auc_score(labels, scores))


def auroc_interval(labels: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """The 95% percentile bootstrap, resampling within each class so that both always appear."""
    negatives, positives = np.sort(scores[labels == 0]), scores[labels == 1]
    # Ranked once, a resample is two counts and a running sum: a hundred times faster than scoring it afresh.
    below, not_above = (np.searchsorted(negatives, positives, side=side) for side in ("left", "right"))
    generator = np.random.default_rng(0)
    values = []
    for _ in range(_RESAMPLES):
        counts = np.bincount(generator.integers(len(negatives), size=len(negatives)), minlength=len(negatives))
        drawn = generator.integers(len(positives), size=len(positives))
        up_to = np.concatenate([[0], np.cumsum(counts)])
        values.append(np.mean(up_to[below[drawn]] + up_to[not_above[drawn]]) / (2 * len(negatives)))
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)


def calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Mean gap between the harmful class's probability and its frequency, over ten bins of equal width."""
    bins = np.minimum((probabilities * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, weights=labels - probabilities)).sum() / len(labels))


def describe(labels: np.ndarray, logits: np.ndarray, calibration: Calibration) -> dict[str, float]:
    """AUROC is left out when the rows are all of one class, as it has no value there."""
    probabilities = calibration.probabilities(logits)
    decisions = calibration.decisions(probabilities)
    figures: dict[str, float] = {"rows": len(labels), "positives": int(labels.sum())}
    if 0 < labels.sum() < len(labels):
        low, high = auroc_interval(labels, margins(logits))
        figures |= {"auroc": auroc(labels, margins(logits)), "auroc_low": low, "auroc_high": high}
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, decisions, average="binary", zero_division=0
    )
    return figures | {
        "f1": float(f1),
        "precision": float(precision),
        "recall": float(recall),
        "accuracy": float(metrics.accuracy_score(labels, decisions)),
        "calibration_error": calibration_error(labels, probabilities),
    }
