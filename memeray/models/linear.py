"""Linear layers, with a quicker product where their weights are frozen on a CPU."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memeray.models.int8 import ROTATED_TOGETHER, Int8Matrix
from memeray.models.packed import PackedMatrix, can_pack


class _Packed:
    def __init__(self, weights: Sequence[Tensor], in_int8: bool) -> None:
        self.weights = weights
        fits = all(size % ROTATED_TOGETHER == 0 for size in weights[0].shape)
        self.kind = Int8Matrix if in_int8 and fits else PackedMatrix

    @cached_property
    def forward(self) -> Callable[..., Tensor]:
        return self.kind(_joined(self.weights))

    @cached_property
    def backward(self) -> Callable[..., Tensor]:
        return self.kind(_joined(self.weights).T.contiguous())


_packed: WeakKeyDictionary[nn.Module, _Packed] = WeakKeyDictionary()
_in_int8: WeakSet[nn.Module] = WeakSet()


def linear(inputs: Tensor, *layers: nn.Module, gelu: bool = False) -> Tensor:
    """The outputs of `layers` side by side, from one product, then GELU if asked."""
    weights, biases = zip(*map(_weight_and_bias, layers), strict=True)
    bias = None if biases[0] is None else _joined(biases)
    if (packed := _packing_of(layers[0], weights)) is None:
        outputs = F.linear(inputs, _joined(weights), bias)
    else:
        inputs, bias = inputs.to(weights[0].dtype), None if bias is None else bias.to(weights[0].dtype)
        if not torch.is_grad_enabled():
            return packed.forward(inputs, bias, gelu)
        outputs = _FrozenProduct.apply(inputs, bias, packed)
    return F.gelu(outputs) if gelu else outputs


def pack_for_training(*layers: Any) -> None:
    """Made among a step's activations, the copies would leave holes between them that cost 0.4 GB."""
    if torch.is_grad_enabled() and (packed := _packing_of(layers[0], [layer.weight for layer in layers])):
        _ = packed.forward, packed.backward


def pack_when_frozen(model: nn.Module) -> None:
    """Send another library's linear layers through `linear`."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def multiply_in_int8(model: nn.Module) -> None:
    """Wherever its frozen layers go through `linear`."""
    for module in model.modules():
        _in_int8.add(module)
        _packed.pop(module, None)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer)


def _weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Of open_clip's attention, those of its queries, keys and values."""
    return (layer.weight, layer.bias) if isinstance(layer, nn.Linear) else (layer.in_proj_weight, layer.in_proj_bias)


def _packing_of(first: nn.Module, weights: Sequence[Tensor]) -> _Packed | None:
    if weights[0].requires_grad or not weights[0].is_cpu or not can_pack(weights[0].dtype):
        return None
    if first not in _packed:
        _packed[first] = _Packed(weights, first in _in_int8)
    return _packed[first]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, packed: _Packed) -> Tensor:
        ctx.packed = packed
        return packed.forward(inputs, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs_need_grad, bias_needs_grad, _ = ctx.needs_input_grad
        return (
            ctx.packed.backward(grad) if inputs_need_grad else None,
            grad.reshape(-1, grad.shape[-1]).sum(0) if bias_needs_grad else None,
            None,
        )
