"""The figures that describe a detector on a set of rows."""

import numpy as np
import pandas as pd
from sklearn import metrics

from memeray.inference.calibration import Calibration, margins

RESAMPLES = 2000
_CALIBRATION_BINS = 10


def score_table(labels: np.ndarray, logits: np.ndarray, calibration: Calibration) -> pd.DataFrame:
    """`margin` ranks the rows: probabilities near 0 and 1 round to ties."""
    probabilities = calibration.probabilities(logits)
    decisions = calibration.decisions(probabilities)
    return pd.DataFrame(
        {"label": labels, "margin": margins(logits), "probability": probabilities, "decision": decisions}
    )


def auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    return float(metrics.roc_auc_score(labels, scores))


def resampled_aurocs(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A bootstrap within each class, so that both always appear. Equal labels draw equal rows, so models pair."""
    order = np.argsort(scores[labels == 0], kind="stable")
    negatives, positives = scores[labels == 0][order], scores[labels == 1]
    # Ranked once, a resample is two counts and a running sum: far faster than scoring it afresh.
    below, not_above = (np.searchsorted(negatives, positives, side=side) for side in ("left", "right"))
    generator = np.random.default_rng(0)
    values = np.empty(RESAMPLES)
    for resample in range(RESAMPLES):
        counts = np.bincount(generator.integers(len(negatives), size=len(negatives)), minlength=len(negatives))
        drawn = generator.integers(len(positives), size=len(positives))
        up_to = np.concatenate([[0], np.cumsum(counts[order])])
        values[resample] = np.mean(up_to[below[drawn]] + up_to[not_above[drawn]]) / (2 * len(negatives))
    return values


def interval(resampled: np.ndarray) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(low), float(high)


def recall_at(labels: np.ndarray, scores: np.ndarray, false_positive_rate: float) -> float:
    """The most that any one threshold gives without going over the rate."""
    rates, recalls, _ = metrics.roc_curve(labels, scores, drop_intermediate=False)
    return float(recalls[rates <= false_positive_rate].max())


def reliability(labels: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
    """`rows`, mean `probability` and `frequency` of the harmful class, in those of ten equal bins that have rows."""
    bins = np.minimum((probabilities * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    by_bin = pd.DataFrame({"probability": probabilities, "frequency": labels}).groupby(bins)
    return by_bin.mean().assign(rows=by_bin.size())


def calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    bins = reliability(labels, probabilities)
    return float(np.average((bins["probability"] - bins["frequency"]).abs(), weights=bins["rows"]))


def describe(scores: pd.DataFrame) -> dict[str, float]:
    """From a `score_table`. AUROC is left out when the rows are all of one class, as it has no value there."""
    labels, ranks, probabilities, decisions = (
        scores[name].to_numpy() for name in ("label", "margin", "probability", "decision")
    )
    figures: dict[str, float] = {"rows": len(labels), "positives": int(labels.sum())}
    if 0 < labels.sum() < len(labels):
        low, high = interval(resampled_aurocs(labels, ranks))
        figures |= {"auroc": auroc(labels, ranks), "auroc_low": low, "auroc_high": high}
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
