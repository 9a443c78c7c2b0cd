import numpy as np
import pytest
from sklearn.metrics import f1_score

from memeray.config.loading import changed, load_settings
from memeray.evaluation.estimates import Estimate, estimate_decisions, over_seeds
from memeray.search.ablation import Outcome, Scored, findings
from memeray.search.arms import arms, titles


def test_the_papers_arms_each_add_one_thing_and_end_at_the_given_settings():
    given = load_settings("paper", "memes", ["dapt.data=tweets", "student.learning_rate=0.01"])
    found = {arm: changed(given, values) for arm, values in arms(given).items()}
    assert {
        arm: (own.student.tuning, own.student.peak_rate, own.dapt.epochs, own.distill.weight and own.distill.tau + 1)
        for arm, own in found.items()
    } == {
        "full": ("full", 2e-5, 0, 0),
        "bitfit": ("bitfit", 0.01, 0, 0),
        "dapt": ("bitfit", 0.01, 3, 0),
        "ungated": ("bitfit", 0.01, 3, 1),
        "gated": ("bitfit", 0.01, 3, 1.7),
    }
    assert found["gated"].model_dump() == given.model_dump()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["distill.weight=0", "distill.unlabelled=more", "student.start_from=model"], ["full", "bitfit", "transfer"]),
        (["distill.tau=0", "distill.unlabelled=more"], ["full", "bitfit", "ungated", "pool"]),
        (["ablate.arms=[gated,bitfit]"], ["bitfit", "gated"]),
    ],
)
def test_only_what_the_settings_turn_on_has_an_arm(overrides, expected):
    assert list(arms(load_settings("text", "posts", overrides))) == expected


@pytest.mark.parametrize(("classes", "average"), [(2, "binary"), (4, "macro")])
def test_f1_is_scikit_learns(classes, average):
    labels, decisions = np.random.default_rng(0).integers(classes, size=(2, 300))
    estimate = estimate_decisions(labels, decisions)["f1"]
    assert estimate.value == pytest.approx(f1_score(labels, decisions, average=average))
    assert estimate.resampled.mean() == pytest.approx(estimate.value, abs=0.01) and estimate.resampled.std() > 0.01


def test_folds_that_agree_by_chance_keep_the_interval_of_their_rows():
    noise = np.random.default_rng(0).normal(size=(3, 2000))
    found = over_seeds([Estimate(0.0, own) for own in noise], on_the_same_rows=False)
    assert found["high"] == pytest.approx(1.96 / 3**0.5, abs=0.1)


def test_distillation_is_compared_with_the_arm_that_has_all_else():
    labels = np.arange(300) % 2

    def runs(skill):
        margins = [np.random.default_rng(seed).normal(skill * labels) for seed in range(3)]
        return [Outcome(*[Scored(labels, np.column_stack([0 * own, own]))] * 2) for own in margins]

    every = {"full": runs(2), "bitfit": runs(1), "dapt": runs(2), "gated": runs(2)}
    found = findings(every, list(every), on_the_same_rows=True)
    assert found["answer"].startswith("Distillation made no clear difference: +0.000")
    assert "DAPT helped" in found["answer"] and "100.0% of full fine-tuning's AUROC" in found["answer"]
    assert findings({"bitfit": runs(5)}, ["bitfit"], True)["table"][0]["f1"]["high"] == 1
    assert findings({arm: every[arm] for arm in ("bitfit", "gated")}, list(every), True)["answer"] == ""
    assert titles(load_settings("paper", "memes", ["ablate.arms=[bitfit,gated]"]))["gated"].startswith("+ DAPT + dist")


def test_full_fine_tuning_sees_every_patch():
    given = load_settings("siglip", "memes", ["student.patch_drop=0.5"])
    dropped = {arm: changed(given, values).student.patch_drop for arm, values in arms(given).items()}
    assert dropped == {"full": 0, "bitfit": 0.5, "ungated": 0.5, "gated": 0.5}
