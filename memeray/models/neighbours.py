"""The teacher's retrieval member: a vote of the nearest labelled training memes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_IMAGE_SHARE = 0.8
# Both the picture and the words this close make a copy. Either alone does not: Hateful Memes repeats each on
# purpose, with the opposite label.
_COPY_SIMILARITY = 0.98
_SMOOTHING = 0.5
_BANK_CHUNK = 16_384


@dataclass(frozen=True)
class Bank:
    embeddings: np.ndarray
    """[rows, 2, width]: picture and text. It may be a memory map."""
    labels: np.ndarray
    folds: np.ndarray


def vote(bank: Bank, embeddings: Tensor, folds: np.ndarray, count: int, classes: int) -> Tensor:
    """Logits [batch, classes] for `embeddings` [batch, 2, width]. No copy votes, nor any row of a meme's own fold."""
    queries = F.normalize(embeddings.float(), dim=-1)
    nearest, labels = queries.new_zeros(len(queries), 0), queries.new_zeros(len(queries), 0, dtype=torch.long)
    for start in range(0, len(bank.labels), _BANK_CHUNK):
        chunk = slice(start, start + _BANK_CHUNK)
        keys = F.normalize(queries.new_tensor(bank.embeddings[chunk]), dim=-1)
        image, text = torch.einsum("qmw,kmw->mqk", queries, keys)
        own_fold = labels.new_tensor((folds[:, None] == bank.folds[chunk]) & (folds[:, None] >= 0)).bool()
        barred = own_fold | (torch.minimum(image, text) >= _COPY_SIMILARITY)
        similarity = torch.lerp(text, image, _IMAGE_SHARE).clamp(min=0).masked_fill(barred, 0)
        candidates = torch.cat([nearest, similarity], dim=1)
        nearest, places = candidates.topk(min(count, candidates.shape[1]))
        labels = torch.cat([labels, labels.new_tensor(bank.labels[chunk]).expand_as(similarity)], 1).gather(1, places)
    votes = queries.new_zeros(len(queries), classes).scatter_add(1, labels, nearest)
    # Balanced as the other members' losses are, so that no evidence means equal logits.
    shares = queries.new_tensor(np.bincount(bank.labels, minlength=classes) / len(bank.labels))
    return (votes / (classes * shares) + _SMOOTHING).log()
