"""What the one loop minimises. An objective holds its model, and turns a batch into each example's losses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memeray.config.settings import Distill
from memeray.data.preprocessing import Example
from memeray.data.randomness import uniform
from memeray.data.roles import NO_LABEL
from memeray.models.arrays import from_array
from memeray.models.gate import gate
from memeray.training.losses import distillation_loss, masked_word_loss, ramp, supervised_loss


@dataclass(frozen=True)
class Batch:
    rows: np.ndarray
    """Row numbers."""
    examples: list[Example]
    seeds: np.ndarray
    """Each row's own, for its masks and its dropout."""
    epoch: int


class Objective(nn.Module):
    """`forward` gives named terms of shape [batch]. The one named `loss` is minimised; all are logged."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


class Classification(Objective):
    """Eq. 14, and with a teacher Eq. 15. `labels` and `teacher_logits` are indexed by row number."""

    def __init__(
        self,
        model: nn.Module,
        labels: np.ndarray,
        weights: np.ndarray,
        teacher_logits: np.ndarray | None = None,
        distill: Distill | None = None,
        has_pool: bool = False,
    ) -> None:
        super().__init__(model)
        self.has_pool = has_pool
        self.labels, self.weights, self.teacher_logits, self.distill = labels, weights, teacher_logits, distill

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.model(batch.examples, batch.seeds)
        labels = from_array(self.labels[batch.rows], logits.device)
        supervised = supervised_loss(logits, labels, _like(logits, self.weights))
        ramped = ramp(batch.epoch, self.distill.ramp_epochs) if self.distill else 0
        # Until the ramp starts, even the logged terms are the same whatever the teacher, so a sweep can share them.
        if self.teacher_logits is None or self.distill is None or not (ramped or self.has_pool):
            return {"loss": supervised}
        teacher, distill = self.teacher_logits[batch.rows], self.distill
        passed = _like(logits, gate(teacher, distill.temperature, distill.tau))
        distilled = distillation_loss(logits, _like(logits, teacher), passed, distill.temperature)
        # The ramp lets a row's label lead, and a row of the pool has none.
        loss = supervised + distill.weight * torch.where(labels == NO_LABEL, 1.0, ramped) * distilled
        terms = {"loss": loss, "supervised_loss": supervised, "distillation_loss": distilled, "gate_coverage": passed}
        return terms | ({"labelled": (labels != NO_LABEL).to(loss.dtype)} if self.has_pool else {})


def _like(logits: Tensor, array: np.ndarray) -> Tensor:
    return from_array(array, logits.device).to(logits.dtype)


class MaskedWords(Objective):
    """Eq. 7, for a model with `word_logits`."""

    model: Any

    def __init__(self, model: nn.Module, probability: float, mask_id: int, patch_drop: float = 0.0) -> None:
        super().__init__(model)
        self.probability, self.mask_id, self.patch_drop = probability, mask_id, patch_drop

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        corrupted, places = mask_words(batch.examples, batch.seeds, self.probability, self.mask_id)
        words = [example["tokens"][own] for example, own in zip(batch.examples, places, strict=True)]
        logits = self.model.word_logits(self.model.thinned(corrupted, batch.seeds, self.patch_drop), places)
        return {"loss": masked_word_loss(logits, words)}


def mask_words(
    examples: Sequence[Example], seeds: np.ndarray, probability: float, mask_id: int
) -> tuple[list[Example], list[np.ndarray]]:
    """The examples with some tokens masked, at least one each, and where those tokens are."""
    draws = uniform(seeds, max(len(example["tokens"]) for example in examples))
    corrupted, places = [], []
    for example, draw in zip(examples, draws, strict=True):
        candidates = np.flatnonzero(example["maskable"])
        own = draw[candidates]
        masked = candidates[(own < probability) | (own == own.min())]
        tokens = example["tokens"].copy()
        tokens[masked] = mask_id
        corrupted.append(example | {"tokens": tokens})
        places.append(masked)
    return corrupted, places
