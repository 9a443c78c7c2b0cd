import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

from memeray.config.settings import Distill
from memeray.models.gate import gate
from memeray.training.losses import class_weights, contrastive_loss, ramp
from memeray.training.objectives import Batch, Classification, mask_words


def test_worked_example():
    teacher = np.array([[2, -1], [0.2, 0.1], [-1.5, 2.5], [0, 1.6]])
    student = torch.tensor([[0.5, 0], [0.3, -0.2], [1, 0.5], [-0.4, 0.9]], dtype=torch.float64)
    distill = Distill(temperature=2, tau=0.7, weight=0.5, ramp_epochs=4)
    objective = Classification(lambda *_: student, np.array([0, 1, 1, 1]), np.array([0.8, 1.4]), teacher, distill)
    terms = objective(Batch(np.arange(4), [], np.zeros(4), epoch=1))
    assert terms["gate_coverage"].tolist() == [1, 0, 1, 0]
    means = [terms[name].mean().item() for name in ("supervised_loss", "distillation_loss", "loss")]
    assert means == pytest.approx([0.8610222446, 0.5772990714, 0.9331846285], abs=1e-10)


def test_a_row_of_the_pool_has_only_the_distillation_term_and_no_ramp():
    student, teacher = torch.zeros(3, 2, dtype=torch.float64), np.array([[0, 4], [0, 4], [0, 0.1]])
    objective = Classification(lambda *_: student, np.array([1, -1, -1]), np.ones(2), teacher, Distill(), has_pool=True)
    soft = 1 / (1 + np.exp([2, -2]))
    expected = [np.log(2), 0.5 * 2**2 * soft @ np.log(2 * soft), 0]
    assert objective(Batch(np.arange(3), [], np.zeros(3), epoch=0))["loss"].tolist() == pytest.approx(expected)


def test_the_contrastive_loss_takes_the_nearest_of_each_class_but_never_the_row_itself():
    generator = torch.Generator().manual_seed(0)
    bank, labels = torch.nn.functional.normalize(torch.randn(12, 5, generator=generator)), torch.arange(12) % 2
    losses = contrastive_loss(bank[:4], labels[:4], bank, labels, torch.eye(4, 12, dtype=torch.bool))
    for row, loss in enumerate(losses):
        similar = (bank @ bank[row]).exp().tolist()
        positive = max(similar[other] for other in range(row % 2, 12, 2) if other != row)
        negatives = similar[1 - row % 2 :: 2]
        assert loss == pytest.approx(-np.log(positive / (positive + max(negatives) + sum(negatives[:2]))), abs=1e-5)


def test_ramp_and_class_weights():
    assert [ramp(epoch, 2) for epoch in range(4)] == [0, 0.5, 1, 1]
    assert ramp(0, 0) == 1
    assert class_weights(np.array([0, 0, 0, 1]), 2).tolist() == pytest.approx([2 / 3, 2])


@given(st.floats(-20, 20), st.floats(0.5, 8), st.floats(0.51, 0.99))
def test_gate_is_a_bound_on_the_margin(margin, temperature, tau):
    slack = abs(margin) - temperature * logit(tau)
    assert abs(slack) < 1e-9 or gate(np.array([[1.0, 1 + margin]]), temperature, tau)[0] == (slack >= 0)


def test_masks_spare_special_tokens_and_take_their_share_but_at_least_one():
    def masks(words):
        example = {"tokens": np.arange(10, words + 12), "maskable": np.array([False, *[True] * words, False])}
        corrupted, places = mask_words([example] * 500, np.arange(500, dtype=np.uint64) << np.uint64(20), 0.15, 4)
        is_masked = np.array([own["tokens"] == 4 for own in corrupted])
        assert [np.flatnonzero(row).tolist() for row in is_masked] == [own.tolist() for own in places]
        assert not is_masked[:, [0, -1]].any() and 4 not in example["tokens"]
        return is_masked[:, 1:-1]

    assert masks(38).mean() == pytest.approx(0.15, abs=0.01)
    assert masks(2).sum(axis=1).min() == 1
