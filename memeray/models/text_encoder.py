"""A frozen Transformers text encoder, under the teacher's text classifier."""

from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from memeray.data.preprocessing import Example
from memeray.models.backbone import Backbone, to_array


class TextEncoder(Backbone):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.encoder = AutoModel.from_pretrained(folder, dtype=torch.float32)
        self.width = self.encoder.config.hidden_size

    def precompute(self, examples: list[Example]) -> list[Example]:
        """`sentence` is the mean of the tokens' final states."""
        rows = [torch.from_numpy(example["tokens"]).long() for example in examples]
        tokens = pad_sequence(rows, batch_first=True, padding_value=self.encoder.config.pad_token_id or 0)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(self.device)
        states = self.encoder(input_ids=tokens.to(self.device), attention_mask=mask).last_hidden_state.float()
        means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return [{"sentence": mean} for mean in to_array(means)]
