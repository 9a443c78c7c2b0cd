import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from memeray.search.trials import Course, Trial
from memeray.search.verdict import gain_over_seeds, verdict

LABELS = np.arange(200) % 2


def margins(skill, seed):
    return np.random.default_rng(seed).normal(skill * LABELS)


def reruns(key, skill, seeds=3):
    return [Trial(key, {}, Course(key), held_out=margins(skill, seed).tolist()) for seed in range(seeds)]


def test_the_gain_is_the_mean_over_seeds():
    pairs = [(margins(1, seed), margins(0.5, seed + 9)) for seed in range(3)]
    expected = np.mean([roc_auc_score(LABELS, new) - roc_auc_score(LABELS, old) for new, old in pairs])
    gain = gain_over_seeds(LABELS, pairs)
    assert gain["low"] < gain["gain"] == pytest.approx(expected) and gain["gain"] < gain["high"]


def test_seeds_that_differ_by_luck_are_seldom_called_a_gain():
    """Here the rows alone would mislead: each pair ranks them alike, and differs in a skill that the seed drew."""
    generator, called = np.random.default_rng(0), 0
    for seed in range(20):
        skills = generator.normal(1, 0.3, size=(3, 2))
        gain = gain_over_seeds(LABELS, [(margins(new, seed), margins(old, seed)) for new, old in skills])
        called += not gain["low"] <= 0 <= gain["high"]
    assert called <= 3


@pytest.mark.parametrize(("skill", "words"), [(2, "helped"), (0, "did harm"), (1, "made no clear difference")])
def test_the_answer_follows_the_interval(skill, words):
    control, best = reruns("control", 1), reruns("best", skill)
    found = verdict(LABELS, [], {"control": control, "undistilled": control, "distilled": best, "winner": best})
    assert found["answer"].startswith(f"Distillation {words}: ") and list(found["gains"]) == ["distillation"]


def test_a_gain_from_other_settings_is_not_credited_to_distillation():
    best = reruns("best", 2)
    arms = {"control": reruns("control", 1), "undistilled": reruns("alone", 2), "distilled": best, "winner": best}
    answer = verdict(LABELS, [], arms)["answer"]
    assert answer.startswith("Distillation made no clear difference") and "The winner beat the control" in answer


def test_one_seed_gives_no_verdict():
    control, best = reruns("control", 1, seeds=1), reruns("best", 2, seeds=1)
    found = verdict(LABELS, [], {"control": control, "undistilled": control, "distilled": best, "winner": best})
    assert found["gains"] == {"distillation": None} and "Too many reruns failed" in found["answer"]
