"""From logits to probabilities and decisions."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit


def margins(logits: np.ndarray) -> np.ndarray:
    """The harmful class's log odds, from logits [rows, 2]: the single logit of Eq. 4."""
    return logits[:, 1].astype(np.float64) - logits[:, 0]


@dataclass(frozen=True)
class Calibration:
    scale: float = 1.0
    offset: float = 0.0
    threshold: float = 0.5
    """A meme is flagged from this probability up."""

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(self.scale * margins(logits) + self.offset)

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities >= self.threshold).astype(np.int64)
