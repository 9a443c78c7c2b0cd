import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, log_softmax, logit
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.utils import resample

from memeray.evaluation.calibrate import fit_calibration
from memeray.evaluation.coverage import coverage_table
from memeray.evaluation.metrics import (
    auroc,
    calibration_error,
    describe,
    interval,
    recall_at,
    resampled_aurocs,
    score_table,
)
from memeray.inference.calibration import Calibration


def as_logits(margins):
    return np.column_stack([np.zeros(len(margins)), margins])


def test_figures_on_a_case_worked_by_hand():
    labels, probabilities = np.array([0, 0, 1, 1, 1]), np.array([0.15, 0.65, 0.35, 0.62, 0.95])
    figures = describe(score_table(labels, as_logits(logit(probabilities)), Calibration()))
    expected = {"rows": 5, "auroc": 4 / 6, "f1": 2 / 3, "accuracy": 0.6, "calibration_error": 1.12 / 5}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert [recall_at(labels, probabilities, rate) for rate in (0.49, 0.5)] == [1 / 3, 1]


def test_rows_of_one_class_have_no_auroc():
    assert "auroc" not in describe(score_table(np.zeros(3, dtype=int), as_logits([0.0, 1, 2]), Calibration()))


def test_interval_agrees_with_scipys_bootstrap_when_scores_tie():
    generator = np.random.default_rng(0)
    labels = (np.arange(180) < 60).astype(int)
    scores = np.round(generator.normal(labels))

    def area(positives, negatives, axis):
        return stats.mannwhitneyu(positives, negatives, axis=axis).statistic / (60 * 120)

    expected = stats.bootstrap((scores[:60], scores[60:]), area, n_resamples=4000, method="percentile", rng=generator)
    assert interval(resampled_aurocs(labels, scores)) == pytest.approx(tuple(expected.confidence_interval), abs=0.008)


def test_calibration_recovers_true_probabilities():
    generator = np.random.default_rng(0)
    odds = generator.normal(-1, 1.5, 20_000)
    labels = (generator.logistic(size=len(odds)) < odds).astype(int)
    probabilities = fit_calibration(labels, as_logits(30 * odds + 9)).probabilities(as_logits(30 * odds + 9))
    np.testing.assert_allclose(probabilities, expit(odds), atol=0.02)
    assert calibration_error(labels, probabilities) < 0.01


@given(st.lists(st.integers(-20, 20), min_size=4, max_size=30), st.integers(0, 1000))
def test_calibration_keeps_the_ranking_and_its_threshold_is_best_for_f1(margins, seed):
    labels, logits = np.random.default_rng(seed).permutation(len(margins)) % 2, as_logits(margins)
    calibration = fit_calibration(labels, logits)
    probabilities = calibration.probabilities(logits)
    assert auroc(labels, probabilities) == pytest.approx(auroc(labels, np.array(margins)))
    best = max(2 * (labels * flagged).sum() / (labels + flagged).sum() for flagged in logits[:, 1] >= logits[:, 1:])
    assert f1_score(labels, calibration.decisions(logits)) == pytest.approx(best)


def drawn_classes(rows, classes=4):
    """Labels, and the true log probabilities that they were drawn from."""
    generator = np.random.default_rng(0)
    truth = log_softmax(generator.normal(np.arange(classes) / 2, 1.5, (rows, classes)), axis=1)
    return (truth + generator.gumbel(size=truth.shape)).argmax(axis=1), truth


def test_figures_for_more_classes_are_scikit_learns():
    labels, logits = drawn_classes(200)
    figures, chosen = describe(score_table(labels, logits, Calibration())), logits.argmax(axis=1)
    assert figures["auroc"] == pytest.approx(roc_auc_score(labels, np.exp(logits), multi_class="ovr"))
    assert figures["f1"] == pytest.approx(f1_score(labels, chosen, average="macro"))
    assert figures["accuracy"] == np.mean(labels == chosen) and "positives" not in figures
    generator = np.random.default_rng(1)
    draws = (resample(range(200), stratify=labels, random_state=seed) for seed in generator.integers(2**31, size=300))
    plain = [roc_auc_score(labels[rows], np.exp(logits[rows]), multi_class="ovr") for rows in draws]
    assert (figures["auroc_low"], figures["auroc_high"]) == pytest.approx(interval(plain), abs=0.01)


def test_calibration_of_more_classes_undoes_scale_and_class_weights():
    labels, truth = drawn_classes(20_000)
    logits = 7 * (truth + np.array([1, 0, -1, 0.5]))
    scores = score_table(labels, logits, fit_calibration(labels, logits))
    np.testing.assert_allclose(scores["probability"], np.exp(truth).max(axis=1), atol=0.03)
    assert np.mean(scores["decision"] == truth.argmax(axis=1)) > 0.98 and describe(scores)["calibration_error"] < 0.015


def test_coverage_table():
    table = coverage_table(np.array([0, 0, 0, 1]), as_logits([-3, -0.1, 4, 1.6]), temperature=2)
    by_tau = {row["tau"]: (row["coverage"], row["accuracy"]) for row in table}
    assert (by_tau[0.5], by_tau[0.7], by_tau[0.9]) == ((1, 0.75), (0.5, 0.5), (0, None))
