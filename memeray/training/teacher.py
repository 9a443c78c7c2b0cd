"""Fitting the teacher's members, and the weights that combine them."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from memeray.config import settings as config
from memeray.data.examples import EMBEDDINGS_AT_ONCE, in_batches
from memeray.data.preprocessing import Example
from memeray.data.roles import TRAIN, VAL, assign_folds
from memeray.errors import UserError
from memeray.evaluation.metrics import auroc
from memeray.inference.calibration import margins
from memeray.models.compute import Compute
from memeray.models.neighbours import Bank
from memeray.models.teacher import Teacher, TeacherShape, embedding_pairs
from memeray.progress import Report, Update, ignore
from memeray.training.classifier import Task, fit_classifier
from memeray.training.contrastive import Contrastive
from memeray.training.loop import Worksite
from memeray.training.losses import class_weights


def fit_teacher(
    task: Task, settings: config.Teacher, seed: int, device: torch.device, report: Report = ignore
) -> tuple[Teacher, dict[str, Any]]:
    """The teacher, and the AUROC and weight of each member. `task.feed` gives embeddings."""
    train, val = task.numbers(TRAIN), task.numbers(VAL)
    folds = assign_folds(task.rows["fingerprint"], (task.rows["role"] == TRAIN).to_numpy(), settings.folds)
    if any((folds[train] == fold).all() for fold in range(settings.folds)):
        raise UserError(f"There are too few different training memes for teacher.folds={settings.folds}. Set it to 1.")
    task, widths = _spooled(task)
    shape = TeacherShape(settings.members, settings.folds, settings.neighbours, task.classes, widths)
    voters = {name: reads for name, (kind, reads) in shape.members.items() if kind == "neighbours"}
    banks = {name: _bank(task, train, folds, reads, widths[reads[0]]) for name, reads in voters.items()}
    torch.manual_seed(seed)
    teacher = Teacher(shape, banks).to(device)

    site = Worksite(Compute(device, torch.float32), micro_batch=EMBEDDINGS_AT_ONCE)
    jobs = [(name, fold, head) for name, heads in teacher.heads.items() for fold, head in enumerate(heads)]
    rows_seen, seconds = 0, 0.0
    for done, (name, fold, head) in enumerate(jobs, start=1):
        own = train[folds[train] != fold]
        objective = Contrastive(head, task, own) if shape.members[name][0] == "contrastive" else None
        position = fit_classifier(head, task, settings, seed, site, training_rows=own, objective=objective)
        rows_seen, seconds = rows_seen + position.rows_seen, seconds + position.seconds
        for epoch, metrics in enumerate(position.history, start=1):
            curves = {f"{name}_{fold}/{metric}": value for metric, value in metrics.items()}
            report(Update(done, len(jobs), curves, step=epoch))

    unseen = {"val": val} | ({"out_of_fold": train} if settings.folds > 1 else {})
    logits = {part: _member_logits(teacher, task, numbers, folds) for part, numbers in unseen.items()}
    if settings.weights == "fitted":
        part = "out_of_fold" if settings.folds > 1 else "val"
        labels = task.labels[unseen[part]]
        fitted = fit_member_weights(logits[part], labels, task.classes)
        teacher.weights, teacher.offsets = map(teacher.weights.new_tensor, fitted)

    members = {name: {"weight": weight} for name, weight in zip(shape.members, teacher.weights.tolist(), strict=True)}
    members["combined"] = {}
    for part, numbers in unseen.items():
        each = [*logits[part].swapaxes(0, 1), teacher.combine(logits[part])]
        for figures, own in zip(members.values(), each, strict=True):
            figures[f"{part}_auroc"] = auroc(task.labels[numbers], margins(own))
    return teacher, {"members": members} | ({"rows_per_second": rows_seen / seconds} if jobs else {})


def fit_member_weights(logits: np.ndarray, labels: np.ndarray, classes: int) -> list[np.ndarray]:
    """Weights of at least 0 for logits [rows, members, classes], and each class's offset, by class-weighted log loss.

    A weight is both a member's say and its temperature, so this also calibrates them.
    """
    row_weights = class_weights(labels, classes)[labels]
    members = logits.shape[1]

    def loss(parameters: np.ndarray) -> float:
        combined = np.einsum("bmc,m->bc", logits, parameters[:members]) + parameters[members:]
        likelihoods = log_softmax(combined, axis=-1)[np.arange(len(labels)), labels]
        # The prior keeps the weights finite when the members separate the rows perfectly.
        return (parameters @ parameters - row_weights @ likelihoods) / len(labels)

    start, bounds = [1 / members] * members + [0] * classes, [(0, None)] * members + [(None, None)] * classes
    return np.split(minimize(loss, start, bounds=bounds).x, [members])


def _member_logits(teacher: Teacher, task: Task, numbers: np.ndarray, folds: np.ndarray) -> np.ndarray:
    batches = in_batches(numbers, EMBEDDINGS_AT_ONCE)
    fed = zip(task.feed(batches), batches, strict=True)
    return np.concatenate([teacher.member_logits(examples, folds[batch]) for examples, batch in fed])


def _on_disk(dtype: type, *shape: int) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _spooled(task: Task) -> tuple[Task, dict[str, int]]:
    """The task with its embeddings in arrays, as every head reads them at every epoch, and their widths."""
    ((first,),) = task.feed([np.arange(1)])
    widths = {name: len(embedding) for name, embedding in first.items()}
    arrays = {name: _on_disk(np.float32, len(task.rows), width) for name, width in widths.items()}
    batches = in_batches(np.arange(len(task.rows)), EMBEDDINGS_AT_ONCE)
    for numbers, examples in zip(batches, task.feed(batches), strict=True):
        for name, array in arrays.items():
            array[numbers] = [example[name] for example in examples]

    def feed(batches: Sequence[np.ndarray]) -> Iterator[list[Example]]:
        return ([{name: array[number] for name, array in arrays.items()} for number in batch] for batch in batches)

    return replace(task, feed=feed), widths


def _bank(task: Task, train: np.ndarray, folds: np.ndarray, reads: list[str], width: int) -> Bank:
    embeddings = _on_disk(np.float16, len(train), 2, width)
    places = in_batches(np.arange(len(train)), EMBEDDINGS_AT_ONCE)
    for own, examples in zip(places, task.feed([train[own] for own in places]), strict=True):
        embeddings[own] = embedding_pairs(examples, reads)
    return Bank(embeddings, task.labels[train], folds[train])
