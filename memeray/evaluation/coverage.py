"""How many rows the confidence gate lets through, and how often the teacher is right on them."""

from typing import Any

import numpy as np

from memeray.data.roles import NO_LABEL
from memeray.models.gate import gate

TAUS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def coverage_table(labels: np.ndarray, logits: np.ndarray, temperature: float) -> list[dict[str, Any]]:
    right = logits.argmax(axis=-1) == labels
    table = []
    for tau in TAUS:
        passed = gate(logits, temperature, tau)
        accuracy = float(right[passed].mean()) if passed.any() and NO_LABEL not in labels else None
        table.append({"tau": tau, "coverage": float(passed.mean()), "accuracy": accuracy})
    return table
