import numpy as np
import pandas as pd
import pytest
from scipy import stats

from memeray.config.settings import Promote
from memeray.evaluation.metrics import score_table
from memeray.evaluation.promotion import auroc_gain, judge
from memeray.inference.calibration import Calibration

LABELS = np.arange(600) % 2
GROUPS = pd.DataFrame({"group": np.where(np.arange(600) < 60, "small", "large")})


def model(separation, seed=0, labels=LABELS):
    """Calibrated: these are the true log odds of two unit normals `separation` apart."""
    noise = np.random.default_rng(seed).normal(size=len(labels))
    return separation * (noise + separation * (labels - 0.5))


def table(margins, labels=LABELS):
    return score_table(labels, np.column_stack([np.zeros(len(margins)), margins]), Calibration())


def failed(challenger, champion=None, **rule):
    gates = judge(table(challenger), None if champion is None else table(champion), GROUPS, Promote(**rule))
    return [gate.name for gate in gates if not gate.passed]


def test_only_a_better_model_beats_the_champion():
    assert failed(model(2, seed=1), model(1)) == []
    assert failed(model(1), model(1)) == ["gain"]
    assert "gain" in failed(model(1, seed=1), model(2))


def test_luck_seldom_promotes_an_equally_good_model():
    gains = [auroc_gain(table(model(1, seed)), table(model(1, seed + 100))) for seed in range(40)]
    assert sum(gain["gain"] > 0 for gain in gains) > 10
    assert sum(gain["low"] > 0 for gain in gains) <= 3


def test_the_interval_is_scipys_paired_bootstrap():
    old = model(1)
    new = old + 0.3 * model(1, seed=1)

    def gain(positives, negatives):
        new_area, old_area = (stats.mannwhitneyu(own[positives], own[negatives]).statistic for own in (new, old))
        return (new_area - old_area) / 300**2

    classes = (np.flatnonzero(LABELS), np.flatnonzero(1 - LABELS))
    expected = stats.bootstrap(classes, gain, n_resamples=1000, method="percentile", rng=0).confidence_interval
    ours = auroc_gain(table(new), table(old))
    assert (ours["low"], ours["high"]) == pytest.approx(tuple(expected), abs=0.002)


def test_the_first_champion_must_clear_the_floor_and_be_calibrated():
    assert failed(model(1)) == []
    assert failed(model(0.1)) == ["floor"]
    assert failed(model(1) + 3) == ["calibration"]


@pytest.mark.parametrize("damage", [lambda margins: -margins, lambda margins: margins - 12], ids=["ranking", "level"])
def test_a_model_that_is_better_overall_but_fails_one_group_is_refused(damage):
    challenger = model(3, seed=1)
    challenger[:60] = damage(challenger[:60])
    assert failed(challenger, model(1.2), min_gain=-1) == ["slices"]


@pytest.mark.parametrize("labels", [LABELS[:99], (np.arange(600) < 9).astype(int), LABELS[:0]])
def test_too_few_rows_or_too_few_of_one_class_decide_nothing(labels):
    (gate,) = judge(table(model(5, labels=labels), labels), None, pd.DataFrame(), Promote())
    assert (gate.name, gate.passed) == ("rows", False)
