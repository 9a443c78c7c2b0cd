"""ViLT's forward pass without padding, on Transformers' own modules and weight names."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.vilt.modeling_vilt import ViltMLMHead, ViltModel

from memeray.data.preprocessing import Example
from memeray.data.randomness import random_part
from memeray.models.arrays import from_array, joined
from memeray.models.attention import Packing, attend, can_flash
from memeray.models.backbone import Backbone
from memeray.models.hub import TRANSFORMERS
from memeray.models.linear import linear, pack_for_training
from memeray.models.patches import Patches, grid
from memeray.models.replay import Blocks, Replay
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
        device, last = self.device, self.vilt.encoder.layer[-1]
        if device.type == "cpu":
            for layers in itertools.chain.from_iterable(map(_products, self.vilt.encoder.layer)):
                pack_for_training(*layers)
        patches = Patches(examples, self.patch)
        words = np.array([len(example["tokens"]) for example in examples])
        lengths = words + 1 + patches.counts
        order = np.argsort(lengths, kind="stable")
        starts = np.empty_like(lengths)
        starts[order] = np.cumsum(lengths[order]) - lengths[order]

        # Each sequence is its words, the picture's own class token, then its patches.
        places = np.concatenate([_ranges(starts, words), starts + words, _ranges(starts + words + 1, patches.counts)])
        tokens = torch.cat([self._embed_captions(examples, words), *self._embed_pictures(patches)])
        hidden = tokens.index_select(0, from_array(np.argsort(places), device))

        packing = Packing(lengths[order].tolist(), device)
        kept = joined([start + own for start, own in zip(starts, wanted, strict=True)], device)
        head_width = self.width // self.config.num_attention_heads
        can_replay = can_flash(device, self.stored_dtype, head_width) and len(self.vilt.encoder.layer) > 1
        hidden = (self._replay if can_replay else self._all_but_last_block())(hidden, packing)
        # Nothing reads the other tokens after the last attention, which saves three quarters of a block.
        context = _attention(last, hidden, packing)
        return self.vilt.layernorm(feed_forward(last, hidden.index_select(0, kept), context.index_select(0, kept)))

    def _all_but_last_block(self) -> Blocks:
        return Blocks(self.vilt.encoder.layer[:-1], _block)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._all_but_last_block(), self.width)

    def _with_fewer_patches(self, example: Example, seed: np.ndarray, dropped: float) -> Example:
        return example | {"patches": random_part(seed, math.prod(grid(example, self.patch)), 1 - dropped)}

    def save(self, folder: Path, tuned: Mapping[str, Tensor]) -> None:
        original = read_vilt_weights(self.folder)
        weights = {name: tuned[name] if name in tuned else original[name] for name, _ in self.named_parameters()}
        self._write(folder / TRANSFORMERS.weights[0], weights)

    def embed_words(self, tokens: Tensor, places: Tensor) -> Tensor:
        text = self.vilt.embeddings.text_embeddings
        words = text.word_embeddings(tokens) + text.token_type_embeddings.weight[0] + text.position_embeddings(places)
        return text.LayerNorm(words) + self.vilt.embeddings.token_type_embeddings.weight[0]

    def picture_places(self) -> tuple[Tensor, Tensor]:
        """The picture's class token [1, width], and what a square grid of patches has added to it [cells, width]."""
        embeddings = self.vilt.embeddings
        places = embeddings.position_embeddings[0] + embeddings.token_type_embeddings.weight[1]
        return embeddings.cls_token[0] + places[0], places[1:]

    def _embed_captions(self, examples: Sequence[Example], lengths: np.ndarray) -> Tensor:
        tokens = joined([example["tokens"] for example in examples], self.device)
        return self.embed_words(tokens, from_array(_ranges(np.zeros_like(lengths), lengths), tokens.device))

    def _embed_pictures(self, patches: Patches) -> tuple[Tensor, Tensor]:
        """Class tokens [batch, width] and patches [all patches, width]."""
        pixels = patches.pixels(self.device).to(torch.float32, memory_format=torch.contiguous_format)
        projection, (first, square) = self.vilt.embeddings.patch_embeddings.projection, self.picture_places()
        embedded = F.linear(pixels.div_(127.5).sub_(1).flatten(1), projection.weight.flatten(1), projection.bias)
        return first.expand(len(patches.counts), -1), embedded + patches.interpolated(square)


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


def _block(block: Any, hidden: Tensor, packing: Packing) -> Tensor:
    return feed_forward(block, hidden, _attention(block, hidden, packing))


def feed_forward(block: Any, hidden: Tensor, context: Tensor) -> Tensor:
    _, mixing, widening, narrowing = _products(block)
    hidden = hidden + linear(context, *mixing)
    return hidden + linear(linear(block.layernorm_after(hidden), *widening, gelu=True), *narrowing)
