"""The one training loop, for DAPT, the teacher's heads and every student."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from memeray.config.settings import Optimisation
from memeray.data.examples import Feed, in_batches
from memeray.data.preprocessing import Example
from memeray.data.randomness import row_seeds
from memeray.errors import Divergence
from memeray.models.bitfit import trainable
from memeray.models.compute import Compute
from memeray.progress import Report, Update, ignore
from memeray.store.location import Location
from memeray.training import workers
from memeray.training.checkpoint import Position, State
from memeray.training.objectives import Batch, Objective

# Reading a loss waits for the GPU, which is then idle until the next batch is ready.
_STEPS_BETWEEN_READINGS = {"cpu": 1, "cuda": 16}


@dataclass(frozen=True)
class Rows:
    numbers: np.ndarray
    """The rows to train on, as `feed` and the objective number them."""
    hashes: np.ndarray
    """Of every row's key, by row number."""
    feed: Feed


@dataclass(frozen=True)
class Validation:
    measure: Callable[[], float]
    """The model's AUROC on the validation rows, the same on every worker."""
    patience: int
    least_epochs: int = 1
    """Patience cannot end a run before this many."""


@dataclass(frozen=True)
class Worksite:
    """Where and how a run is carried out. Its result depends on this only by rounding."""

    compute: Compute
    micro_batch: int = 32
    checkpoint: Location | None = None
    checkpoint_seconds: float = math.inf
    report: Report = ignore


def learning_rate(step: int, steps: int, settings: Optimisation) -> float:
    """A linear rise and a linear fall, neither of which wastes a step at zero."""
    rising = round(settings.warmup * steps)
    return settings.peak_rate * ((step + 1) / rising if step < rising else (steps - step) / (steps - rising))


def best_epoch(history: list[dict[str, float]]) -> int:
    return int(np.argmax([epoch["val_auroc"] for epoch in history]))


class Loop:
    """Every worker makes one, on an equal model, and calls `run`."""

    def __init__(self, objective: Objective, rows: Rows, settings: Optimisation, seed: int, site: Worksite) -> None:
        self.rows, self.settings, self.seed, self.site = rows, settings, seed, site
        self.steps_per_epoch = math.ceil(len(rows.numbers) / settings.batch_size)
        self.steps = settings.epochs * self.steps_per_epoch
        parameters = trainable(objective.model)
        groups = [
            {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.state = State(parameters, torch.optim.AdamW(groups, fused=True))
        self.objective: nn.Module = objective
        if workers.world_size() > 1:
            # Without the first broadcast, only the trainable parameters' gradients ever cross the network.
            self.objective = DistributedDataParallel(
                objective, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        self.last_saved = time.monotonic()

    def run(self, validation: Validation | None = None, pause_after: int | None = None) -> Position:
        """Train, from the checkpoint if there is one. With `validation`, the model ends as its best epoch left it."""
        state = self.state
        if self.site.checkpoint and self.site.checkpoint.is_file():
            # One that is cut short is refused before anything is taken from it, and training starts again.
            with suppress(SafetensorError):
                state.restore(self.site.checkpoint)
        if not workers.agree(state.position.step, self.site.compute.device):
            raise RuntimeError("Another job replaced the checkpoint while these workers were reading it.")
        history = state.position.history
        for number, metrics in enumerate(history, start=1):
            self.site.report(Update(number * self.steps_per_epoch, self.steps, metrics, milestone=True))

        while not self._is_finished(validation) and len(history) < (pause_after or math.inf):
            metrics = self._train_epoch(len(history))
            history.append(metrics | ({"val_auroc": validation.measure()} if validation else {}))
            if validation and best_epoch(history) == len(history) - 1:
                state.best = {name: parameter.detach().clone() for name, parameter in state.parameters.items()}
            state.position.epoch_sums = {}
            self._save()
            self.site.report(Update(state.position.step, self.steps, history[-1], milestone=True))

        for name, best in state.best.items():
            state.parameters[name].data.copy_(best)
        state.position.finished = self._is_finished(validation)
        return state.position

    def _is_finished(self, validation: Validation | None) -> bool:
        history = self.state.position.history
        if validation and validation.least_epochs <= len(history) < self.settings.epochs:
            return len(history) - 1 - best_epoch(history) >= validation.patience
        return len(history) >= self.settings.epochs

    def _train_epoch(self, epoch: int) -> dict[str, float]:
        position = self.state.position
        seeds = row_seeds(self.rows.hashes, self.seed, epoch)
        order = self.rows.numbers[np.argsort(seeds[self.rows.numbers], kind="stable")]
        batches = in_batches(order, self.settings.batch_size)[position.step - epoch * self.steps_per_epoch :]
        plan = [self._micro_batches(batch) for batch in batches]
        started = time.monotonic()
        examples = iter(self.rows.feed([part for parts in plan for part in parts]))
        steps = list(zip(batches, plan, strict=True))
        for stretch in in_batches(steps, _STEPS_BETWEEN_READINGS[self.site.compute.device.type]):
            sums, norms = [], []
            for step, (batch, parts) in enumerate(stretch, position.step):
                sums.append(self._accumulate(batch, parts, examples, seeds, epoch))
                norms.append(self._update(step))
            self._read([len(batch) for batch, _ in stretch], sums, norms)
            position.seconds += time.monotonic() - started
            if time.monotonic() - self.last_saved >= self.site.checkpoint_seconds:
                self._save()
            started = time.monotonic()
        return {name: total / len(order) for name, total in position.epoch_sums.items()}

    def _micro_batches(self, batch: np.ndarray) -> list[np.ndarray]:
        # A worker with no share must still join the gradient exchange, so it runs one row that counts for nothing.
        return in_batches(workers.own_share(batch), self.site.micro_batch) or [batch[:1]]

    def _accumulate(
        self, batch: np.ndarray, parts: list[np.ndarray], fed: Iterator[list[Example]], seeds: np.ndarray, epoch: int
    ) -> dict[str, Tensor]:
        """Leave the gradient of the global batch's mean loss on the parameters, and return this worker's sums."""
        counts = float(len(workers.own_share(batch)) > 0)
        sums = torch.zeros((), device=self.site.compute.device)
        for part in parts:
            can_wait = isinstance(self.objective, DistributedDataParallel) and part is not parts[-1]
            with self.objective.no_sync() if can_wait else nullcontext():  # type: ignore[operator]
                with self.site.compute.autocast():
                    terms = self.objective(Batch(part, next(fed), seeds[part], epoch))
                # DDP averages over workers, where the loss needs their sum.
                (terms["loss"].sum() * (counts * workers.world_size() / len(batch))).backward()
            sums = sums + counts * torch.stack([term.detach().sum() for term in terms.values()])
        return dict(zip(terms, sums, strict=True))

    def _update(self, step: int) -> Tensor:
        """Returns the gradient's norm."""
        state = self.state
        norm = nn.utils.clip_grad_norm_(state.parameters.values(), self.settings.max_grad_norm)
        for group in state.optimiser.param_groups:
            group["lr"] = learning_rate(step, self.steps, self.settings)
        state.optimiser.step()
        state.optimiser.zero_grad()
        return norm

    def _read(self, sizes: list[int], sums: list[dict[str, Tensor]], norms: list[Tensor]) -> None:
        """Check the steps just taken, count them and report them."""
        position = self.state.position
        table = torch.stack([torch.stack([norm, *own.values()]) for norm, own in zip(norms, sums, strict=True)])
        for size, (norm, *totals) in zip(sizes, workers.sum_over_workers(table).tolist(), strict=True):
            terms = dict(zip(sums[0], totals, strict=True))
            position.step += 1
            if not math.isfinite(terms["loss"] + norm):
                raise Divergence(f"Training diverged at step {position.step}. Lower the learning_rate.")
            position.epoch_sums = {name: position.epoch_sums.get(name, 0.0) + terms[name] for name in terms}
            position.rows_seen += size
            self.site.report(Update(position.step, self.steps, {"batch_loss": terms["loss"] / size}))

    def _save(self) -> None:
        if self.site.checkpoint and workers.rank() == 0:
            self.state.save(self.site.checkpoint)
        self.last_saved = time.monotonic()
