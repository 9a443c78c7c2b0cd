"""Fitting the teacher's members, and the weights that combine them."""

import tempfile
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from memeray.config import settings as config
from memeray.data.examples import in_batches
from memeray.data.roles import TRAIN, VAL
from memeray.errors import UserError
from memeray.evaluation.metrics import auroc
from memeray.inference.calibration import margins
from memeray.models.compute import Compute
from memeray.models.neighbours import Bank
from memeray.models.teacher import Teacher, TeacherShape, assign_folds, embedding_pairs
from memeray.progress import Report, Update, ignore
from memeray.training.classifier import Task, fit_classifier
from memeray.training.loop import Worksite
from memeray.training.losses import class_weights

_ROWS_AT_ONCE = 1024


def fit_teacher(
    task: Task, settings: config.Teacher, seed: int, device: torch.device, report: Report = ignore
) -> tuple[Teacher, dict[str, Any]]:
    """The teacher, and the AUROC and weight of each member. `task.feed` gives embeddings."""
    train, val = task.numbers(TRAIN), task.numbers(VAL)
    folds = assign_folds(task.rows["fingerprint"], (task.rows["role"] == TRAIN).to_numpy(), settings.folds)
    if any((folds[train] == fold).all() for fold in range(settings.folds)):
        raise UserError(f"There are too few different training memes for teacher.folds={settings.folds}. Set it to 1.")
    ((first,),) = task.feed([train[:1]])
    widths = {name: len(embedding) for name, embedding in first.items() if name != "tokens"}
    shape = TeacherShape(settings.members, settings.folds, settings.neighbours, task.classes, widths)
    bank = _bank(task, train, folds, widths["image"]) if "neighbours" in settings.members else None
    torch.manual_seed(seed)
    teacher = Teacher(shape, bank).to(device)

    site = Worksite(Compute(device, torch.float32), micro_batch=_ROWS_AT_ONCE)
    jobs = [(name, fold, head) for name, heads in teacher.heads.items() for fold, head in enumerate(heads)]
    rows_seen, seconds = 0, 0.0
    for done, (name, fold, head) in enumerate(jobs, start=1):
        position = fit_classifier(head, task, settings, seed, site, training_rows=train[folds[train] != fold])
        rows_seen, seconds = rows_seen + position.rows_seen, seconds + position.seconds
        for epoch, metrics in enumerate(position.history, start=1):
            curves = {f"{name}_{fold}/{metric}": value for metric, value in metrics.items()}
            report(Update(done, len(jobs), curves, step=epoch))

    unseen = {"val": val} | ({"out_of_fold": train} if settings.folds > 1 else {})
    logits = {part: _member_logits(teacher, task, numbers, folds) for part, numbers in unseen.items()}
    if settings.weights == "fitted":
        part = "out_of_fold" if settings.folds > 1 else "val"
        labels = task.labels[unseen[part]]
        teacher.weights.copy_(torch.from_numpy(fit_member_weights(logits[part], labels, task.classes)))

    members = {name: {"weight": weight} for name, weight in zip(shape.members, teacher.weights.tolist(), strict=True)}
    members["combined"] = {}
    for part, numbers in unseen.items():
        each = [*logits[part].swapaxes(0, 1), teacher.combine(logits[part])]
        for figures, own in zip(members.values(), each, strict=True):
            figures[f"{part}_auroc"] = auroc(task.labels[numbers], margins(own))
    return teacher, {"members": members} | ({"rows_per_second": rows_seen / seconds} if jobs else {})


def fit_member_weights(logits: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Weights of at least 0 that minimise the class-weighted log loss of logits [rows, members, classes]."""
    row_weights = class_weights(labels, classes)[labels]
    members = logits.shape[1]

    def loss(weights: np.ndarray) -> float:
        likelihoods = log_softmax(np.einsum("bmc,m->bc", logits, weights), axis=-1)[np.arange(len(labels)), labels]
        # The prior keeps the weights finite when the members separate the rows perfectly.
        return (weights @ weights - row_weights @ likelihoods) / len(labels)

    return minimize(loss, np.full(members, 1 / members), bounds=[(0, None)] * members).x


def _member_logits(teacher: Teacher, task: Task, numbers: np.ndarray, folds: np.ndarray) -> np.ndarray:
    batches = in_batches(numbers, _ROWS_AT_ONCE)
    fed = zip(task.feed(batches), batches, strict=True)
    return np.concatenate([teacher.member_logits(examples, folds[batch]) for examples, batch in fed])


def _bank(task: Task, train: np.ndarray, folds: np.ndarray, width: int) -> Bank:
    with tempfile.TemporaryFile() as file:
        embeddings = np.memmap(file, np.float16, "w+", shape=(len(train), 2, width))
    places = in_batches(np.arange(len(train)), _ROWS_AT_ONCE)
    for own, examples in zip(places, task.feed([train[own] for own in places]), strict=True):
        embeddings[own] = embedding_pairs(examples)
    return Bank(embeddings, task.labels[train], folds[train])
