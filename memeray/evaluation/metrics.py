"""The figures that describe a detector on a set of rows."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from sklearn import metrics

from memeray.inference.calibration import Calibration, margins

RESAMPLES = 2000
_CALIBRATION_BINS = 10


def score_table(labels: np.ndarray, logits: np.ndarray, calibration: Calibration) -> pd.DataFrame:
    """`margin` ranks the rows: probabilities near 0 and 1 round to ties."""
    scores = {"probability": calibration.probabilities(logits), "decision": calibration.decisions(logits)}
    return pd.DataFrame({"label": labels, "margin": margins(logits).tolist()} | scores)


def margins_in(scores: pd.DataFrame) -> np.ndarray:
    """As `margins` gave them: [rows] for two classes, and [rows, classes] for more."""
    return np.array(scores["margin"].tolist())


def outcomes(scores: pd.DataFrame) -> np.ndarray:
    """1 where the class that `probability` is of is the row's own."""
    labels = scores["label"].to_numpy()
    return labels if margins_in(scores).ndim == 1 else (labels == scores["decision"].to_numpy()).astype(np.int64)


def _rankings(labels: np.ndarray, scores: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each class that occurs against the rest: which rows are of it, and their scores for it."""
    if scores.ndim == 1:
        return [(labels == 1, scores)]
    return [(labels == label, scores[:, label]) for label in np.unique(labels)]


def auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    return float(np.mean([metrics.roc_auc_score(*ranking) for ranking in _rankings(labels, scores)]))


def resamples(labels: np.ndarray) -> Iterator[np.ndarray]:
    """How often each row is drawn, within its class. Equal labels draw equal rows, so that models pair."""
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    generator = np.random.default_rng(0)
    for _ in range(RESAMPLES):
        drawn = np.concatenate([rows[generator.integers(len(rows), size=len(rows))] for rows in classes])
        yield np.bincount(drawn, minlength=len(labels))


def resampled_aurocs(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    areas = [_area_under_counts(*ranking) for ranking in _rankings(labels, scores)]
    return np.array([sum(area(counts) for area in areas) / len(areas) for counts in resamples(labels)])


def _area_under_counts(is_positive: np.ndarray, scores: np.ndarray) -> Callable[[np.ndarray], float]:
    """AUROC from how often each row is drawn. Ranked once, that is a running sum: far faster than scoring afresh."""
    positives, negatives = np.flatnonzero(is_positive), np.flatnonzero(~is_positive)
    negatives = negatives[np.argsort(scores[negatives], kind="stable")]
    below, not_above = (np.searchsorted(scores[negatives], scores[positives], side=side) for side in ("left", "right"))

    def area(counts: np.ndarray) -> float:
        up_to = np.concatenate([[0], np.cumsum(counts[negatives])])
        return counts[positives] @ (up_to[below] + up_to[not_above]) / (2 * len(negatives) * len(positives))

    return area


def interval(resampled: np.ndarray) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(low), float(high)


def recall_at(labels: np.ndarray, scores: np.ndarray, false_positive_rate: float) -> float:
    """The most that any one threshold gives without going over the rate."""
    rates, recalls, _ = metrics.roc_curve(labels, scores, drop_intermediate=False)
    return float(recalls[rates <= false_positive_rate].max())


def reliability(labels: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
    """`rows`, mean `probability` and `frequency` of the label 1, in those of ten equal bins that have rows."""
    bins = np.minimum((probabilities * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    by_bin = pd.DataFrame({"probability": probabilities, "frequency": labels}).groupby(bins)
    return by_bin.mean().assign(rows=by_bin.size())


def calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    bins = reliability(labels, probabilities)
    return float(np.average((bins["probability"] - bins["frequency"]).abs(), weights=bins["rows"]))


def describe(scores: pd.DataFrame) -> dict[str, float]:
    """From a `score_table`. AUROC is left out when the rows are all of one class, as it has no value there."""
    labels, probabilities, decisions = (scores[name].to_numpy() for name in ("label", "probability", "decision"))
    ranks, present = margins_in(scores), np.unique(labels)
    figures: dict[str, float] = {"rows": len(labels)} | ({"positives": int(labels.sum())} if ranks.ndim == 1 else {})
    if len(present) > 1:
        low, high = interval(resampled_aurocs(labels, ranks))
        figures |= {"auroc": auroc(labels, ranks), "auroc_low": low, "auroc_high": high}
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, decisions, labels=[1] if ranks.ndim == 1 else present, average="macro", zero_division=0
    )
    return figures | {
        "f1": float(f1),
        "precision": float(precision),
        "recall": float(recall),
        "accuracy": float(metrics.accuracy_score(labels, decisions)),
        "calibration_error": calibration_error(outcomes(scores), probabilities),
    }
