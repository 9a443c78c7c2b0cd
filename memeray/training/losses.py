"""The paper's losses, one value for each example. The loop divides their sum by the global batch's size."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from memeray.data.roles import NO_LABEL
from memeray.models.arrays import from_array


def class_weights(labels: np.ndarray, classes: int) -> np.ndarray:
    return len(labels) / (classes * np.bincount(labels, minlength=classes))


def supervised_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Eq. 14. PyTorch's own mean would divide by the sum of the weights instead of the number of examples."""
    return F.cross_entropy(logits, labels, weight=weights, ignore_index=NO_LABEL, reduction="none")


def distillation_loss(logits: Tensor, teacher_logits: Tensor, gate: Tensor, temperature: float) -> Tensor:
    """Eq. 13, from logits [batch, classes]. An example that the gate shuts out counts, as zero."""
    student, teacher = (F.log_softmax(scores / temperature, dim=-1) for scores in (logits, teacher_logits))
    return gate * temperature**2 * F.kl_div(student, teacher, log_target=True, reduction="none").sum(-1)


def contrastive_loss(states: Tensor, labels: Tensor, bank: Tensor, bank_labels: Tensor, is_itself: Tensor) -> Tensor:
    """RGCL's, on unit vectors: the bank's nearest of a row's own class, against its nearest and the batch's others."""
    similarity, agrees = states @ bank.T, labels[:, None] == bank_labels
    positive, negative = (similarity.masked_fill(~own, -1).amax(1) for own in (agrees & ~is_itself, ~agrees))
    in_batch = (states @ states.T).masked_fill(labels[:, None] == labels, -torch.inf)
    return torch.column_stack([positive, negative, in_batch]).logsumexp(1) - positive


def ramp(epoch: int, ramp_epochs: int) -> float:
    """α(e) of Eq. 15, with epochs counted from 0."""
    return min(1.0, epoch / ramp_epochs) if ramp_epochs else 1.0


def masked_word_loss(logits: Tensor, words: Sequence[np.ndarray]) -> Tensor:
    """Eq. 7: each example's mean over its own masked `words`, from logits [all masked positions, vocabulary].

    Transformers takes one mean over the whole batch's positions, which weights long captions more.
    """
    counts = np.array([len(own) for own in words])
    targets, owners, sizes = (
        from_array(array, logits.device)
        for array in (np.concatenate(words).astype(np.int64), np.repeat(np.arange(len(words)), counts), counts)
    )
    losses = F.cross_entropy(logits.float(), targets, reduction="none")
    return losses.new_zeros(len(words)).index_add(0, owners, losses) / sizes
