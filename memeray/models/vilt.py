"""ViLT's forward pass without padding, on Transformers' own modules and weight names."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.vilt.modeling_vilt import ViltMLMHead, ViltModel

from memeray.data.preprocessing import Example
from memeray.data.randomness import random_part
from memeray.models.attention import Packing, attend
from memeray.models.backbone import Backbone
from memeray.models.hub import TRANSFORMERS
from memeray.models.linear import linear, pack_for_training
from memeray.models.vilt_weights import DECODER, WORD_EMBEDDINGS, assign, read_vilt_config, read_vilt_weights


class Vilt(Backbone):
    """Its features are the pooler's output."""

    rows_in_cache = 16

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.config = read_vilt_config(folder)
        self.width = self.config.hidden_size
        self._load(read_vilt_weights(folder))
        self.patch: int = self.vilt.embeddings.patch_embeddings.patch_size[0]

    def _load(self, weights: dict[str, Tensor]) -> None:
        with torch.device("meta"):
            self.vilt: Any = ViltModel(self.config)
        assign(self, weights, self.folder)

    def forward(self, examples: Sequence[Example]) -> Tensor:
        first_tokens = self.encode(examples, [np.zeros(1, dtype=np.int64)] * len(examples))
        return self.vilt.pooler.dense(first_tokens).tanh()

    def encode(self, examples: Sequence[Example], wanted: Sequence[np.ndarray]) -> Tensor:
        """Final states [all wanted positions, width] at each example's `wanted` text positions, in the given order."""
        for layers in itertools.chain.from_iterable(map(_products, self.vilt.encoder.layer)):
            pack_for_training(*layers)
        cut = list(map(self._cut, examples))
        words = np.array([len(example["tokens"]) for example in examples])
        patches = np.array([len(own) for own in cut])
        lengths = words + 1 + patches
        order = np.argsort(lengths, kind="stable")
        starts = np.empty_like(lengths)
        starts[order] = np.cumsum(lengths[order]) - lengths[order]

        # Each sequence is its words, the picture's own class token, then its patches.
        places = np.concatenate([_ranges(starts, words), starts + words, _ranges(starts + words + 1, patches)])
        tokens = torch.cat([self._embed_captions(examples, words), *self._embed_pictures(examples, cut)])
        hidden = tokens.index_select(0, self._tensor(np.argsort(places)))

        packing = Packing(lengths[order].tolist(), self.device)
        kept = self._tensor(np.concatenate([start + own for start, own in zip(starts, wanted, strict=True)]))
        *blocks, last = self.vilt.encoder.layer
        for block in blocks:
            hidden = feed_forward(block, hidden, _attention(block, hidden, packing))
        # Nothing reads the other tokens after the last attention, which saves three quarters of a block.
        context = _attention(last, hidden, packing)
        return self.vilt.layernorm(feed_forward(last, hidden[kept], context[kept]))

    def _with_fewer_patches(self, example: Example, seed: np.ndarray, dropped: float) -> Example:
        return example | {"patches": random_part(seed, math.prod(self._grid(example)), 1 - dropped)}

    def save(self, folder: Path, tuned: Mapping[str, Tensor]) -> None:
        original = read_vilt_weights(self.folder)
        weights = {name: tuned[name] if name in tuned else original[name] for name, _ in self.named_parameters()}
        self._write(folder / TRANSFORMERS.weights[0], weights)

    def embed_words(self, tokens: Tensor, places: Tensor) -> Tensor:
        text = self.vilt.embeddings.text_embeddings
        words = text.word_embeddings(tokens) + text.token_type_embeddings.weight[0] + text.position_embeddings(places)
        return text.LayerNorm(words) + self.vilt.embeddings.token_type_embeddings.weight[0]

    def class_token(self) -> Tensor:
        """The picture's, [1, width]."""
        return self.vilt.embeddings.cls_token[0] + self._picture_places()[0]

    def patch_places(self, grid: tuple[int, int]) -> Tensor:
        """What each patch of a picture of that many rows and columns has added to it, [patches, width]."""
        learned = self._picture_places()[1:]
        side = int(len(learned) ** 0.5)
        square = learned.view(1, side, side, -1).permute(0, 3, 1, 2)
        return F.interpolate(square, grid, mode="bilinear", align_corners=True)[0].flatten(1).T

    def _picture_places(self) -> Tensor:
        return self.vilt.embeddings.position_embeddings[0] + self.vilt.embeddings.token_type_embeddings.weight[1]

    def _embed_captions(self, examples: Sequence[Example], lengths: np.ndarray) -> Tensor:
        tokens = np.concatenate([example["tokens"] for example in examples])
        return self.embed_words(self._tensor(tokens), self._tensor(_ranges(np.zeros_like(lengths), lengths)))

    def _grid(self, example: Example) -> tuple[int, int]:
        return example["pixels"].shape[0] // self.patch, example["pixels"].shape[1] // self.patch

    def _cut(self, example: Example) -> np.ndarray:
        """[patches, 3 × patch × patch] in 8 bits."""
        (rows, columns), patch = self._grid(example), self.patch
        cut = example["pixels"].reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
        return cut.reshape(rows * columns, -1)[_kept(example)]

    def _embed_pictures(self, examples: Sequence[Example], cut: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Class tokens [batch, width] and patches [all patches, width]."""
        pixels = self._tensor(np.concatenate(cut)).float().div_(127.5).sub_(1)
        projection = self.vilt.embeddings.patch_embeddings.projection
        patches = F.linear(pixels, projection.weight.flatten(1), projection.bias)
        resized = {grid: self.patch_places(grid) for grid in dict.fromkeys(map(self._grid, examples))}
        places = torch.cat([resized[self._grid(example)][_kept(example)] for example in examples])
        return self.class_token().expand(len(examples), -1), patches + places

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


def _kept(example: Example) -> Any:
    return example.get("patches", slice(None))


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _products(block: Any) -> list[list[nn.Module]]:
    """The layers of each of its products."""
    attention, others = block.attention.attention, (block.attention.output, block.intermediate, block.output)
    return [[attention.query, attention.key, attention.value], *([own.dense] for own in others)]


def attention_inputs(block: Any, hidden: Tensor) -> Tensor:
    """Queries, keys and values [..., 3, heads, head width]."""
    attention = block.attention.attention
    qkv = linear(block.layernorm_before(hidden), *_products(block)[0])
    return qkv.unflatten(-1, (3, attention.num_attention_heads, attention.attention_head_size))


def _attention(block: Any, hidden: Tensor, packing: Packing) -> Tensor:
    return attend(attention_inputs(block, hidden), packing).flatten(1)


def feed_forward(block: Any, hidden: Tensor, context: Tensor) -> Tensor:
    _, mixing, widening, narrowing = _products(block)
    hidden = hidden + linear(context, *mixing)
    return hidden + linear(linear(block.layernorm_after(hidden), *widening, gelu=True), *narrowing)
