"""Linear layers that make use of their weights being frozen.

On a CPU, oneDNN rearranges a weight matrix at every product. A frozen one is rearranged once, here, which takes the
bf16 rate from about 720 to about 900 GFLOP/s on two cores.
"""

from functools import cache, cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ONEDNN = torch.ops.mkldnn
# oneDNN picks a layout for an expected number of rows. The one for large batches serves small ones too.
_EXPECTED_ROWS = 2048


class _Packed:
    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights

    @cached_property
    def forward(self) -> Tensor:
        return _ONEDNN._reorder_linear_weight(torch.cat(self.weights), _EXPECTED_ROWS)

    @cached_property
    def backward(self) -> Tensor:
        return _ONEDNN._reorder_linear_weight(torch.cat(self.weights).T.contiguous(), _EXPECTED_ROWS)


_packed: WeakKeyDictionary[nn.Linear, _Packed] = WeakKeyDictionary()


def linear(inputs: Tensor, *layers: nn.Linear, gelu: bool = False) -> Tensor:
    """The outputs of `layers` side by side, from one product, then GELU if asked."""
    weight = layers[0].weight
    bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers])
    if weight.requires_grad or not weight.is_cpu or not _can_pack(weight.dtype):
        outputs = F.linear(inputs, _joined([layer.weight for layer in layers]), bias)
    else:
        packed = _packed.setdefault(layers[0], _Packed([layer.weight for layer in layers]))
        inputs, bias = inputs.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
        if gelu and not torch.is_grad_enabled():
            return _ONEDNN._linear_pointwise(inputs, packed.forward, bias, "gelu", [], "none")
        outputs = _FrozenProduct.apply(inputs, bias, packed)
    return F.gelu(outputs) if gelu else outputs


def pack_when_frozen(model: nn.Module) -> None:
    """Send another library's linear layers through `linear`."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer)


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _ONEDNN._is_mkldnn_bf16_supported())


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, packed: _Packed) -> Tensor:
        ctx.packed = packed
        return _ONEDNN._linear_pointwise(inputs, packed.forward, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs_need_grad, bias_needs_grad, _ = ctx.needs_input_grad
        return (
            _ONEDNN._linear_pointwise(grad, ctx.packed.backward, None, "none", [], "") if inputs_need_grad else None,
            grad.reshape(-1, grad.shape[-1]).sum(0) if bias_needs_grad else None,
            None,
        )
