import numpy as np
import pytest
from scipy.special import expit

from memeray.errors import Refusal
from memeray.evaluation.thresholds import Aim, rates, threshold_for


def platform(rows, seed):
    generator = np.random.default_rng(seed)
    labels = (generator.random(rows) < 0.25).astype(int)
    return labels, expit(generator.normal(2.5 * labels - 2))


@pytest.mark.parametrize(
    ("aim", "rate", "low", "high"),
    [(Aim(precision=0.9), "precision", 0.9, 0.93), (Aim(false_positive_rate=0.02), "false_positive_rate", 0.015, 0.02)],
)
def test_from_300_labels_the_aim_is_met_on_average_on_new_rows_with_little_to_spare(aim, rate, low, high):
    labels, probabilities = platform(50_000, 999)
    thresholds = [threshold_for(aim, *platform(300, seed)) for seed in range(200)]
    flagged = [labels[probabilities >= threshold] for threshold in thresholds]
    reached = {
        "precision": np.mean([own.mean() for own in flagged]),
        "false_positive_rate": np.mean([(own == 0).sum() for own in flagged]) / (labels == 0).sum(),
    }
    assert low <= reached[rate] <= high


def test_tied_scores_are_flagged_together_or_not_at_all():
    labels, probabilities = np.array([1] * 10 + [0] * 10), np.array([0.9] * 5 + [0.5] * 10 + [0.1] * 5)
    decisions = (probabilities >= threshold_for(Aim(precision=0.8), labels, probabilities)).astype(int)
    assert {name: own["value"] for name, own in rates(labels, decisions).items()} == {
        "precision": 1,
        "recall": 0.5,
        "false_positive_rate": 0,
    }


@pytest.mark.parametrize("aim", [Aim(precision=0.999), Aim(false_positive_rate=0.001)])
def test_an_aim_that_so_few_rows_cannot_show_is_refused(aim):
    with pytest.raises(Refusal, match="The best that these 300 rows can vouch for"):
        threshold_for(aim, *platform(300, 0))
