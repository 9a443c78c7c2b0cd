"""The small networks from features to logits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memeray.config.settings import HeadKind
from memeray.data.randomness import uniform
from memeray.models.arrays import from_array

# Text embeddings overfit sooner than picture embeddings, so they enter smaller. The head can still scale them up.
_TEXT_SCALE = 0.5


def unit_scale(embeddings: Tensor) -> Tensor:
    """Every row at the length that gives its elements a mean square of 1."""
    return F.normalize(embeddings.float(), dim=-1) * embeddings.shape[-1] ** 0.5


def side_by_side(image: Tensor, text: Tensor) -> Tensor:
    return torch.cat([unit_scale(image), _TEXT_SCALE * unit_scale(text)], dim=-1)


def dropout(features: Tensor, seeds: np.ndarray | None, probability: float) -> Tensor:
    """Each row's mask comes from its own seed. Without seeds, as in scoring, nothing is dropped."""
    if seeds is None or not probability:
        return features
    kept = from_array(uniform(seeds, features.shape[-1]) >= probability, features.device)
    return features * kept / (1 - probability)


@dataclass(frozen=True)
class HeadShape:
    kind: HeadKind
    classes: int
    width: int | None = None
    dropout: float = 0.0


class Head(nn.Module):
    """One logit per class. It runs in float32, since bf16 logits would give many rows the same score."""

    def __init__(self, inputs: int, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        width = shape.width or inputs
        layers = [nn.Linear(inputs, width), nn.GELU()] if shape.kind == "mlp" else []
        self.layers = nn.Sequential(*layers, nn.Linear(width if layers else inputs, shape.classes))

    def forward(self, features: Tensor, seeds: np.ndarray | None = None) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.logits(self.hidden(features, seeds))

    def hidden(self, features: Tensor, seeds: np.ndarray | None = None) -> Tensor:
        states = dropout(features.float(), seeds, self.shape.dropout)
        for layer in list(self.layers)[:-1]:
            states = layer(states)
        return states

    def logits(self, hidden: Tensor) -> Tensor:
        return self.layers[-1](hidden)
