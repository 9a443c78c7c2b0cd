"""Fitting any classifier with the one loop: class weights, early stopping on validation AUROC, distillation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import nn

from memeray.config import settings as config
from memeray.data.examples import Feed, in_batches
from memeray.data.roles import NO_LABEL, TRAIN, VAL
from memeray.data.shards import row_hashes
from memeray.errors import Divergence
from memeray.evaluation.metrics import auroc
from memeray.inference.calibration import margins
from memeray.models.arrays import from_array
from memeray.models.gate import gate
from memeray.training import workers
from memeray.training.checkpoint import Position
from memeray.training.loop import Loop, Rows, Validation, Worksite
from memeray.training.losses import class_weights
from memeray.training.objectives import Classification, Objective


@dataclass(frozen=True)
class Task:
    """Rows with `split`, `id`, `label` and `role`, numbered as `feed` numbers them."""

    rows: pd.DataFrame
    feed: Feed
    classes: int

    @property
    def labels(self) -> np.ndarray:
        return self.rows["label"].to_numpy()

    def numbers(self, role: str) -> np.ndarray:
        return np.flatnonzero(self.rows["role"] == role)

    @property
    def class_weights(self) -> np.ndarray:
        return class_weights(self.labels[self.numbers(TRAIN)], self.classes)


def score(model: nn.Module, task: Task, numbers: np.ndarray, site: Worksite) -> np.ndarray:
    """Logits [rows, classes] on every worker, each row scored exactly once."""
    logits = torch.zeros(len(numbers), task.classes, device=site.compute.device)
    places = in_batches(workers.own_share(np.arange(len(numbers))), site.micro_batch)
    with site.compute.scoring():
        for own, examples in zip(places, task.feed([numbers[own] for own in places]), strict=True):
            logits[from_array(own, logits.device)] = model(examples)
    if not workers.sum_over_workers(logits).isfinite().all():
        raise Divergence("Training diverged: the model's scores are not numbers. Lower the learning_rate.")
    return logits.cpu().numpy()


def fit_classifier(
    model: nn.Module,
    task: Task,
    settings: config.Student | config.Teacher,
    seed: int,
    site: Worksite,
    *,
    training_rows: np.ndarray | None = None,
    teacher_logits: np.ndarray | None = None,
    distill: config.Distill | None = None,
    objective: Objective | None = None,
    pause_after: int | None = None,
) -> Position:
    numbers = task.numbers(TRAIN) if training_rows is None else training_rows
    has_pool = NO_LABEL in task.labels[numbers]
    objective = objective or Classification(model, task.labels, task.class_weights, teacher_logits, distill, has_pool)
    val = task.numbers(VAL)
    least_epochs = 1
    if teacher_logits is not None and distill and gate(teacher_logits[numbers], distill.temperature, distill.tau).any():
        least_epochs += distill.ramp_epochs

    def measure() -> float:
        return auroc(task.labels[val], margins(score(model, task, val, site)))

    loop = Loop(objective, Rows(numbers, row_hashes(task.rows), task.feed), settings, seed, site)
    return loop.run(Validation(measure, settings.patience, least_epochs), pause_after)
