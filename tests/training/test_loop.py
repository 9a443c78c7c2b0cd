import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from memeray.config.settings import Optimisation
from memeray.data.randomness import hash_text
from memeray.errors import UserError
from memeray.models.bitfit import trainable
from memeray.models.vilt import Vilt
from memeray.store.location import Location
from memeray.training import loop
from memeray.training.loop import Loop, Rows, Validation, Worksite, learning_rate
from memeray.training.objectives import Objective
from tests.helpers import memory_feed
from tests.training.runs import FLOAT32, as_worker, dapt_run, outcome, student_run

both_runs = pytest.mark.parametrize("run", [student_run, dapt_run])


def assert_equal_to_rounding(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@both_runs
def test_accumulation_matches_one_large_batch(run, vilt_folder):
    assert_equal_to_rounding(outcome(run, vilt_folder, micro_batch=3), outcome(run, vilt_folder))


def test_two_workers_match_one_large_batch(vilt_folder, tmp_path):
    torch.multiprocessing.spawn(as_worker, (vilt_folder, tmp_path), nprocs=2)
    for run in (student_run, dapt_run):
        for rank in range(2):
            own = safetensors.torch.load_file(tmp_path / f"{run.__name__}_{rank}")
            assert_equal_to_rounding(own, outcome(run, vilt_folder))


@both_runs
@pytest.mark.parametrize("last_step", [3, 5, 7, 12])
def test_resumed_run_matches_uninterrupted_run(run, last_step, vilt_folder, tmp_path):
    site, steps = {"checkpoint": Location.parse(str(tmp_path / "checkpoint")), "checkpoint_seconds": 0}, []

    def die(update):
        if update.done == last_step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(vilt_folder, report=die, **site)
    resumed = outcome(run, vilt_folder, report=lambda update: update.milestone or steps.append(update.done), **site)
    assert steps == list(range(last_step, 13))
    torch.testing.assert_close(resumed, outcome(run, vilt_folder), rtol=0, atol=0)


@both_runs
def test_reading_losses_as_seldom_as_on_a_gpu_changes_nothing(run, vilt_folder, monkeypatch):
    often, seldom = [], []
    expected = outcome(run, vilt_folder, report=often.append)
    monkeypatch.setitem(loop._STEPS_BETWEEN_READINGS, "cpu", 3)
    torch.testing.assert_close(outcome(run, vilt_folder, report=seldom.append), expected, rtol=0, atol=0)
    assert seldom == often


def test_a_checkpoint_that_is_cut_short_counts_as_absent(vilt_folder, tmp_path):
    checkpoint = Location(f"{tmp_path}/checkpoint")
    clean = outcome(student_run, vilt_folder, checkpoint=checkpoint)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    torch.testing.assert_close(outcome(student_run, vilt_folder, checkpoint=checkpoint), clean, rtol=0, atol=0)


def test_bitfit_changes_and_checkpoints_only_its_own_parameters(vilt_folder, tmp_path):
    model, _, _ = student_run(vilt_folder, checkpoint=Location.parse(str(tmp_path / "checkpoint")))
    original = Vilt(vilt_folder).state_dict()
    changed = {name for name, weight in model.backbone.state_dict().items() if not torch.equal(weight, original[name])}
    expected = {name for name in original if name.endswith("bias") or "layernorm" in name.lower()}
    assert {name for name in expected if "key.bias" not in name} <= changed <= expected
    stored = safetensors.torch.load_file(tmp_path / "checkpoint")
    assert {key.partition("/")[2] for key in stored} == set(trainable(model))


class Squares(Objective):
    """Pulls a line towards each row's number, and notes the rows that it is given."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(1, 1))
        self.seen = []

    def forward(self, batch):
        self.seen.append(batch.rows.tolist())
        targets = torch.tensor(batch.rows, dtype=torch.float32)
        return {"loss": (self.model(targets[:, None] / 10)[:, 0] - targets) ** 2}


def loop_over(objective, count, seed=0, **settings):
    rows = Rows(np.arange(count), hash_text(map(str, range(count))), memory_feed([{}] * count))
    return Loop(objective, rows, Optimisation(**settings), seed, Worksite(FLOAT32))


def test_updates_equal_a_plain_adamw_loop():
    objective, settings = Squares(), {"epochs": 2, "batch_size": 4, "learning_rate": 0.1, "max_grad_norm": 30}
    plain = copy.deepcopy(objective.model)
    loop_over(objective, 10, warmup=0.34, **settings).run()
    optimiser = torch.optim.AdamW([{"params": plain.weight}, {"params": plain.bias, "weight_decay": 0}])
    for rows, rate in zip(objective.seen, [0.05, 0.1, 0.1, 0.075, 0.05, 0.025], strict=True):
        targets = torch.tensor(rows, dtype=torch.float32)[:, None]
        optimiser.zero_grad()
        nn.functional.mse_loss(plain(targets / 10), targets).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 30)
        optimiser.param_groups[0]["lr"] = optimiser.param_groups[1]["lr"] = rate
        optimiser.step()
    torch.testing.assert_close(objective.model.state_dict(), plain.state_dict())


def test_every_epoch_has_every_row_once_in_an_order_of_its_own():
    orders = []
    for seed in range(2):
        objective = Squares()
        loop_over(objective, 21, seed, epochs=2, batch_size=8).run()
        orders += np.concatenate(objective.seen).reshape(2, -1).tolist()
    assert all(sorted(order) == list(range(21)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


def test_training_stops_early_and_keeps_the_best_epoch():
    objective, aurocs, biases = Squares(), iter([0.6, 0.8, 0.7, 0.8, 0.99]), []

    def measure():
        biases.append(objective.model.bias.item())
        return next(aurocs)

    position = loop_over(objective, 8, epochs=9).run(Validation(measure, patience=2))
    assert len(position.history) == len(set(biases)) == 4
    assert objective.model.bias.item() == biases[1]


def test_divergence_is_an_error_and_not_a_model():
    with pytest.raises(UserError, match="diverged"):
        loop_over(Squares(), 8, learning_rate=1e30).run()


@pytest.mark.parametrize("steps", [1, 2, 5, 100])
@pytest.mark.parametrize("warmup", [0, 0.1, 0.9])
def test_no_step_has_a_rate_of_zero_or_above_the_peak(steps, warmup):
    rates = [learning_rate(step, steps, Optimisation(warmup=warmup, learning_rate=1)) for step in range(steps)]
    assert min(rates) > 0 and max(rates) == 1
