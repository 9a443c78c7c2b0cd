"""Retrieval-guided contrastive learning (Mei et al., 2024), for a head of the teacher."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from memeray.data.examples import EMBEDDINGS_AT_ONCE, in_batches
from memeray.models.teacher import MemberHead
from memeray.training.classifier import Task
from memeray.training.losses import contrastive_loss, supervised_loss
from memeray.training.objectives import Batch, Objective


class Contrastive(Objective):
    """Eq. 14, and a pull towards each row's nearest of its own class. The rows `among` are embedded each epoch."""

    model: MemberHead

    def __init__(self, model: MemberHead, task: Task, among: np.ndarray) -> None:
        super().__init__(model)
        self.feed, self.labels, self.weights, self.among = task.feed, task.labels, task.class_weights, among
        self.epoch = -1

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if batch.epoch != self.epoch:
            with torch.no_grad():
                hidden = map(self.model.hidden, self.feed(in_batches(self.among, EMBEDDINGS_AT_ONCE)))
                self.epoch, self.bank = batch.epoch, F.normalize(torch.cat(list(hidden)), dim=-1)
        states = self.model.hidden(batch.examples, batch.seeds)
        labels, bank_labels, is_itself = (
            torch.tensor(array, device=states.device)
            for array in (self.labels[batch.rows], self.labels[self.among], batch.rows[:, None] == self.among)
        )
        supervised = supervised_loss(self.model.head.logits(states), labels, states.new_tensor(self.weights))
        contrast = contrastive_loss(F.normalize(states, dim=-1), labels, self.bank, bank_labels, is_itself)
        return {"loss": supervised + contrast, "supervised_loss": supervised}
