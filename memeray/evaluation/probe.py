"""The baseline that a teacher and a student must beat: logistic regression on frozen embeddings of unit length."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from memeray.evaluation.metrics import auroc
from memeray.inference.calibration import margins

_CS = (1, 4, 16, 64, 256)


def fit_probe(
    embeddings: np.ndarray, labels: np.ndarray, folds: np.ndarray, classes: int, given_c: float | None
) -> tuple[np.ndarray, dict[str, float]]:
    """Its weights [width + 1, classes], its `c` and its `out_of_fold_auroc`. C rises for as long as that does."""
    areas = {}
    for c in (given_c,) if given_c else _CS:
        logits = np.zeros((len(labels), classes))
        for is_own in (folds == fold for fold in np.unique(folds)):
            weights = _fit(embeddings[~is_own], labels[~is_own], classes, c)
            logits[is_own] = probe_logits(weights, embeddings[is_own])
        areas[c] = auroc(labels, margins(logits))
        if areas[c] < max(areas.values()):
            break
    best = max(areas, key=areas.__getitem__)
    return _fit(embeddings, labels, classes, best), {"c": best, "out_of_fold_auroc": areas[best]}


def probe_logits(weights: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    return normalize(embeddings) @ weights[:-1] + weights[-1]


def _fit(embeddings: np.ndarray, labels: np.ndarray, classes: int, c: float) -> np.ndarray:
    weights = np.zeros((embeddings.shape[1] + 1, classes))
    if len(np.unique(labels)) > 1:
        # NumPy's and SciPy's threads wait on each other, which more than doubled the time.
        with threadpool_limits(1):
            fitted = LogisticRegression(C=c, max_iter=1000).fit(normalize(embeddings), labels)
        # Of two classes, only the second gets weights.
        weights[:, fitted.classes_[-len(fitted.coef_) :]] = np.vstack([fitted.coef_.T, fitted.intercept_])
    return weights
