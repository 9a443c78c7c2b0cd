"""Products with a frozen matrix on a CPU.

oneDNN rearranges a weight matrix at every product. Rearranging it once lifts the bf16 rate from about 720 to about 900
GFLOP/s on two cores. With AVX2 alone torch's own product is the quicker, at 185 against 160, or 112 with GELU.
"""

from functools import cache

import torch
from torch import Tensor

_ONEDNN = torch.ops.mkldnn
# oneDNN picks a layout for an expected number of rows. The one for large batches serves small ones too.
EXPECTED_ROWS = 2048


class PackedMatrix:
    def __init__(self, weight: Tensor) -> None:
        self.weight = _ONEDNN._reorder_linear_weight(weight, EXPECTED_ROWS)

    def __call__(self, inputs: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
        activation, approximation = ("gelu", "none") if gelu else ("none", "")
        return _ONEDNN._linear_pointwise(inputs, self.weight, bias, activation, [], approximation)


@cache
def can_pack(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _ONEDNN._is_mkldnn_bf16_supported())
