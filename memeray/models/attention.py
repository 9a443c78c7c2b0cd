"""Self-attention over sequences that lie end to end, with no padding between them."""

import itertools
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from memeray.models.arrays import from_array


class Packing:
    """Where each sequence of a batch lies among its tokens. Equal lengths are best given side by side."""

    def __init__(self, lengths: Sequence[int], device: torch.device, mask: Tensor | None = None) -> None:
        """Sequences of one length may have a `mask` [length, length], which is added to their scores."""
        self.mask = mask
        self.runs = [(len(list(equal)), length) for length, equal in itertools.groupby(lengths)]
        self.run_tokens = [count * length for count, length in self.runs]
        self.lengths, self.longest, self.device = lengths, max(lengths), device

    @cached_property
    def offsets(self) -> Tensor:
        """Where each begins, and where the last ends."""
        return from_array(np.cumsum([0, *self.lengths], dtype=np.int32), self.device)

    @cached_property
    def padded(self) -> tuple[Tensor, Tensor]:
        """Were they padded: which places [batch, longest] would hold a token, and their numbers."""
        is_token = np.arange(self.longest) < np.array(self.lengths)[:, None]
        return from_array(is_token, self.device), from_array(np.flatnonzero(is_token), self.device)


def attend(qkv: Tensor, packing: Packing) -> Tensor:
    """[tokens, 3, heads, head width] to [tokens, heads, head width]."""
    with torch.autocast(qkv.device.type, enabled=False):
        if packing.mask is None and can_flash(qkv.device, qkv.dtype, qkv.shape[-1]):
            return attend_unpadded(qkv, packing)
        # A GPU wants few large kernels. On a CPU, SDPA's bf16 kernel is several times slower than two products.
        return attend_padded(qkv, packing) if qkv.is_cuda else _AttendByLength.apply(qkv, packing)


@cache
def can_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type != "cuda" or dtype != torch.bfloat16 or head_width % 8 or head_width > 128:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8


def attend_unpadded(qkv: Tensor, packing: Packing) -> Tensor:
    """FlashAttention itself: what `varlen_attn` chooses changes with torch's version and with the card."""
    places = (packing.offsets, packing.offsets, packing.longest, packing.longest)
    return torch.ops.aten._flash_attention_forward(*qkv.unbind(1), *places, 0.0, False, False)[0]


def attend_padded(qkv: Tensor, packing: Packing) -> Tensor:
    def attended(tokens: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = tokens.unflatten(0, (len(packing.lengths), -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask).transpose(1, 2).flatten(0, 1)

    if len(packing.runs) == 1:
        return attended(qkv, None if packing.mask is None else packing.mask.to(qkv.dtype))
    is_token, places = packing.padded
    padded = qkv.new_zeros(is_token.numel(), *qkv.shape[1:]).index_copy(0, places, qkv)
    return attended(padded, is_token[:, None, None]).index_select(0, places)


def attend_from_one(
    query: Tensor, states: Tensor, kv_weight: Tensor, kv_bias: Tensor, mask: Tensor | float = 0.0
) -> Tensor:
    """One query [batch, heads, head width] over states [batch, length, width]. `mask` is added to the scores.

    The query is carried into the states' space, so that no token needs its key or its value. The keys' bias cancels.
    """
    heads, head_width = query.shape[1:]
    to_keys, to_values = kv_weight.unflatten(0, (2, heads, head_width))
    scores = torch.einsum("bhd,hdw->bhw", query * head_width**-0.5, to_keys) @ states.mT
    mixed = (scores + mask).softmax(-1) @ states
    return torch.einsum("bhw,hdw->bhd", mixed, to_values).flatten(1) + kv_bias.chunk(2)[1]


def _by_run(tokens: Tensor, packing: Packing) -> list[Tensor]:
    """Views of [tokens, ..., heads, head width] as [..., sequences, heads, length, head width], one for each run."""
    parts = tokens.split(packing.run_tokens)
    return [part.unflatten(0, run).movedim((0, 1), (-4, -2)) for part, run in zip(parts, packing.runs, strict=True)]


class _AttendByLength(torch.autograd.Function):
    """Attention within each run of equal lengths, which needs no mask and stays in the CPU's cache.

    The backward pass is written out so that each run's gradient lands in place, with no copies to join them.
    """

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, packing: Packing) -> Tensor:
        context = torch.empty_like(qkv[:, 0], memory_format=torch.contiguous_format)
        scale = qkv.shape[-1] ** -0.5
        weights = []
        for (query, key, value), out in zip(_by_run(qkv, packing), _by_run(context, packing), strict=True):
            scores = (query * scale) @ key.mT
            weight = (scores if packing.mask is None else scores.add_(packing.mask.to(scores.dtype))).softmax(-1)
            out.copy_(weight @ value)
            if ctx.needs_input_grad[0]:
                weights.append(weight)
        ctx.packing = packing
        ctx.save_for_backward(qkv, *weights)
        return context

    @staticmethod
    def backward(ctx: Any, context_grad: Tensor) -> tuple[Tensor, None]:
        qkv, *weights = ctx.saved_tensors
        qkv_grad = torch.empty_like(qkv)
        scale = qkv.shape[-1] ** -0.5
        views = (_by_run(tensor, ctx.packing) for tensor in (qkv, qkv_grad, context_grad))
        for (query, key, value), out, grad, weight in zip(*views, weights, strict=True):
            score_grad = torch._softmax_backward_data(grad @ value.mT, weight, -1, weight.dtype)
            torch.mul(score_grad @ key, scale, out=out[0])
            torch.mul(score_grad.mT @ query, scale, out=out[1])
            out[2].copy_(weight.mT @ grad)
        return qkv_grad, None
