"""From logits to probabilities and decisions."""

from dataclasses import dataclass

import numpy as np


def margins(logits: np.ndarray) -> np.ndarray:
    """Of two classes, the harmful one's log odds [rows]: Eq. 4's logit. Of more, each one's [rows, classes]."""
    logits = logits.astype(np.float64)
    if logits.shape[1] == 2:
        return logits[:, 1] - logits[:, 0]
    others = [np.logaddexp.reduce(np.delete(logits, own, axis=1), axis=1) for own in range(logits.shape[1])]
    return logits - np.column_stack(others)


@dataclass(frozen=True)
class Calibration:
    scale: float = 1.0
    offset: float | list[float] = 0.0
    """Of more than two classes, one for each."""
    threshold: float = 0.5
    """Of two classes, the harmful one is chosen from this probability up."""

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Of the harmful class or, of more than two, of the chosen one."""
        odds = self.log_odds(logits, 1) if logits.shape[1] == 2 else margins(self._adjusted(logits)).max(axis=1)
        return np.exp(-np.logaddexp(0, -odds))

    def log_odds(self, logits: np.ndarray, label: int) -> np.ndarray:
        """Of two classes, always the harmful one's."""
        if logits.shape[1] == 2:
            return self.scale * margins(logits) + self.offset
        return margins(self._adjusted(logits))[:, label]

    def decisions(self, logits: np.ndarray) -> np.ndarray:
        if logits.shape[1] == 2:
            return (self.probabilities(logits) >= self.threshold).astype(np.int64)
        return self._adjusted(logits).argmax(axis=1)

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * logits.astype(np.float64) + self.offset
