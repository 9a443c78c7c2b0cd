"""Fitting the probability calibration and the decision threshold, on validation rows."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from sklearn.metrics import precision_recall_curve

from memeray.inference.calibration import Calibration, margins


def fit_calibration(labels: np.ndarray, logits: np.ndarray) -> Calibration:
    if logits.shape[1] > 2:
        return _scale_and_offsets(labels, logits.astype(np.float64))
    calibration = Calibration(*_platt(labels, margins(logits)))
    return replace(calibration, threshold=_best_threshold(labels, calibration.probabilities(logits)))


def _platt(labels: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Platt's scaling. His softened targets keep it finite on separable rows; a positive slope keeps the ranking."""
    positives, negatives = labels.sum(), len(labels) - labels.sum()
    targets = np.where(labels == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    centre, spread = scores.mean(), scores.std() or 1.0
    design = np.column_stack([(scores - centre) / spread, np.ones_like(scores)])

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        odds = design @ parameters
        return np.mean(np.logaddexp(0, odds) - targets * odds), (expit(odds) - targets) @ design / len(odds)

    slope, intercept = minimize(loss_and_gradient, [1, 0], jac=True, bounds=[(1e-2, None), (None, None)], tol=1e-12).x
    return float(slope / spread), float(intercept - slope * centre / spread)


def _scale_and_offsets(labels: np.ndarray, logits: np.ndarray) -> Calibration:
    """The same for more classes. The offsets take back what the class weights gave to the rare ones."""
    classes = logits.shape[1]
    targets = (np.eye(classes)[labels] * len(labels) + 1) / (len(labels) + classes)
    spread = logits.std(axis=1).mean() or 1.0

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        likelihoods = log_softmax(parameters[0] * logits / spread + parameters[1:], axis=1)
        errors = (np.exp(likelihoods) - targets) / len(labels)
        return -np.sum(targets * likelihoods) / len(labels), np.r_[np.sum(errors * logits) / spread, errors.sum(axis=0)]

    bounds = [(1e-2, None)] + [(None, None)] * classes
    slope, *offsets = minimize(loss_and_gradient, [1] + [0] * classes, jac=True, bounds=bounds, tol=1e-12).x.tolist()
    return Calibration(float(slope / spread), offsets)


def _best_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The best for F1, set halfway down to the next score so that rounding cannot move a validation row across it."""
    precision, recall, thresholds = precision_recall_curve(labels, probabilities)
    f1 = 2 * precision[:-1] * recall[:-1] / np.maximum(precision[:-1] + recall[:-1], 1e-12)
    lowest_flagged = thresholds[np.argmax(f1)]
    return float((lowest_flagged + probabilities[probabilities < lowest_flagged].max(initial=0)) / 2)
