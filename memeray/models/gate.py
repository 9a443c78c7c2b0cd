"""The teacher's confidence, and the gate on it (Eq. 8 to 10)."""

import numpy as np
from scipy.special import softmax


def confidence(teacher_logits: np.ndarray, temperature: float) -> np.ndarray:
    return softmax(teacher_logits.astype(np.float64) / temperature, axis=-1).max(axis=-1)


def gate(teacher_logits: np.ndarray, temperature: float, tau: float) -> np.ndarray:
    return confidence(teacher_logits, temperature) >= tau
