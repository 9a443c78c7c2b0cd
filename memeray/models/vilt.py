"""ViLT's forward pass without padding, on Transformers' own modules and weight names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.models.vilt.modeling_vilt import ViltMLMHead, ViltModel

from memeray.data.preprocessing import Example
from memeray.models.attention import Packing, attend
from memeray.models.backbone import Backbone
from memeray.models.hub import TRANSFORMERS
from memeray.models.linear import linear
from memeray.models.vilt_weights import DECODER, WORD_EMBEDDINGS, assign, read_vilt_config, read_vilt_weights


class Vilt(Backbone):
    """Its features are the pooler's output."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.config = read_vilt_config(folder)
        self.width = self.config.hidden_size
        self._load(read_vilt_weights(folder))

    def _load(self, weights: dict[str, Tensor]) -> None:
        with torch.device("meta"):
            self.vilt: Any = ViltModel(self.config)
        assign(self, weights, self.folder)

    def forward(self, examples: Sequence[Example]) -> Tensor:
        first_tokens = self.encode(examples, [np.zeros(1, dtype=np.int64)] * len(examples))
        return self.vilt.pooler.dense(first_tokens).tanh()

    def encode(self, examples: Sequence[Example], wanted: Sequence[np.ndarray]) -> Tensor:
        """Final states [all wanted positions, width] at each example's `wanted` text positions, in the given order."""
        patch = self.vilt.embeddings.patch_embeddings.patch_size[0]
        grids = [(example["pixels"].shape[0] // patch, example["pixels"].shape[1] // patch) for example in examples]
        words = np.array([len(example["tokens"]) for example in examples])
        patches = np.array([rows * columns for rows, columns in grids])
        lengths = words + 1 + patches
        order = np.argsort(lengths, kind="stable")
        starts = np.empty_like(lengths)
        starts[order] = np.cumsum(lengths[order]) - lengths[order]

        # Each sequence is its words, the picture's own class token, then its patches.
        places = np.concatenate([_ranges(starts, words), starts + words, _ranges(starts + words + 1, patches)])
        tokens = torch.cat([self._embed_words(examples, words), *self._embed_pictures(examples, grids, patch)])
        hidden = tokens.index_select(0, self._tensor(np.argsort(places)))

        packing = Packing(lengths[order].tolist(), self.device)
        kept = self._tensor(np.concatenate([start + own for start, own in zip(starts, wanted, strict=True)]))
        *blocks, last = self.vilt.encoder.layer
        for block in blocks:
            hidden = _feed_forward(block, hidden, _attention(block, hidden, packing))
        # Nothing reads the other tokens after the last attention, which saves three quarters of a block.
        context = _attention(last, hidden, packing)
        return self.vilt.layernorm(_feed_forward(last, hidden[kept], context[kept]))

    def save(self, folder: Path, tuned: Mapping[str, Tensor]) -> None:
        original = read_vilt_weights(self.folder)
        weights = {name: tuned[name] if name in tuned else original[name] for name, _ in self.named_parameters()}
        self._write(folder / TRANSFORMERS.weights[0], weights)

    def _embed_words(self, examples: Sequence[Example], lengths: np.ndarray) -> Tensor:
        text = self.vilt.embeddings.text_embeddings
        words = text.word_embeddings(self._tensor(np.concatenate([example["tokens"] for example in examples])))
        places = text.position_embeddings(self._tensor(_ranges(np.zeros_like(lengths), lengths)))
        modality = self.vilt.embeddings.token_type_embeddings.weight[0]
        return text.LayerNorm(words + text.token_type_embeddings.weight[0] + places) + modality

    def _embed_pictures(
        self, examples: Sequence[Example], grids: list[tuple[int, int]], patch: int
    ) -> tuple[Tensor, Tensor]:
        """Class tokens [batch, width] and patches [all patches, width]."""
        embeddings = self.vilt.embeddings
        cut = [
            example["pixels"].reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 3 * patch**2)
            for example, (rows, columns) in zip(examples, grids, strict=True)
        ]
        pixels = self._tensor(np.concatenate(cut)).float().div_(127.5).sub_(1)
        projection = embeddings.patch_embeddings.projection
        patches = F.linear(pixels, projection.weight.flatten(1), projection.bias)

        learned = embeddings.position_embeddings[0] + embeddings.token_type_embeddings.weight[1]
        side = int((len(learned) - 1) ** 0.5)
        square = learned[1:].view(1, side, side, -1).permute(0, 3, 1, 2)
        resized = {
            grid: F.interpolate(square, grid, mode="bilinear", align_corners=True)[0].flatten(1).T
            for grid in dict.fromkeys(grids)
        }
        class_tokens = (embeddings.cls_token[0] + learned[0]).expand(len(examples), -1)
        return class_tokens, patches + torch.cat([resized[grid] for grid in grids])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)


class MaskedVilt(Vilt):
    """ViLT with its masked-language head, for DAPT."""

    def _load(self, weights: dict[str, Tensor]) -> None:
        with torch.device("meta"):
            self.vilt = ViltModel(self.config)
            self.mlm_score = ViltMLMHead(self.config)
        # The checkpoint decides, not the configuration: Transformers 5 always says tied, and the released one is not.
        tied = torch.equal(weights.setdefault(DECODER, weights[WORD_EMBEDDINGS]), weights[WORD_EMBEDDINGS])
        assign(self, weights, self.folder)
        if tied:
            self.mlm_score.decoder.weight = self.vilt.get_input_embeddings().weight
        # It gets no gradient from this loss, and DDP would wait for one.
        self.vilt.pooler.requires_grad_(False)

    def word_logits(self, examples: Sequence[Example], masked: Sequence[np.ndarray]) -> Tensor:
        """[all masked positions, vocabulary]."""
        return self.mlm_score(self.encode(examples, masked))


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _attention(block: Any, hidden: Tensor, packing: Packing) -> Tensor:
    attention = block.attention.attention
    qkv = linear(block.layernorm_before(hidden), attention.query, attention.key, attention.value)
    with torch.autocast(hidden.device.type, enabled=False):
        return attend(qkv.unflatten(1, (3, attention.num_attention_heads, -1)), packing).flatten(1)


def _feed_forward(block: Any, hidden: Tensor, context: Tensor) -> Tensor:
    hidden = hidden + linear(context, block.attention.output.dense)
    return hidden + linear(
        linear(block.layernorm_after(hidden), block.intermediate.dense, gelu=True), block.output.dense
    )
