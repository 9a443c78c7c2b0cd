"""Products with a frozen matrix in 8 bits, which a CPU with VNNI makes at twice the rate of bf16.

Each token is rounded on a scale of its own. A transformer's few huge channels would stretch that scale, so both sides
are first rotated, 32 channels at a time, which spreads those out and leaves the product as it was (QuaRot: Ashkboos et
al., 2024). That needs no sample of the data, and so serves gradients too.
"""

import math
from functools import cache, reduce

import torch
from torch import Tensor

from memeray.models.packed import EXPECTED_ROWS, PackedMatrix

ROTATED_TOGETHER = 32
_LARGEST, _ZERO = 127, 128
_SAME_BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}


class Int8Matrix:
    def __init__(self, weight: Tensor) -> None:
        """`weight` is [outputs, inputs], and has a multiple of `ROTATED_TOGETHER` inputs."""
        with torch.autocast("cpu", enabled=False):
            rounded, scales = _rounded(weight.float())
        self.weight = torch.ops.onednn.qlinear_prepack(rounded, [EXPECTED_ROWS, weight.shape[1]])
        # Rotating both sides multiplies the product by that number.
        self.scales = scales[:, 0] / ROTATED_TOGETHER
        self.zeros = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, inputs: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            rounded, scales = _rounded(inputs.reshape(-1, inputs.shape[-1]))
            # With signed inputs, oneDNN falls back to code that is thousands of times slower.
            unsigned = rounded.view(torch.uint8).add_(_ZERO)
            outputs = torch.ops.onednn.qlinear_pointwise(
                unsigned, 1.0, _ZERO, self.weight, self.scales, self.zeros, None, 1.0, 0, inputs.dtype, "none", [], ""
            )
            outputs = outputs.mul_(scales) if bias is None else torch.addcmul(bias, outputs, scales, out=outputs)
            return (torch.ops.aten.gelu_(outputs) if gelu else outputs).reshape(*inputs.shape[:-1], -1)


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rotated rows in 8 bits, and each one's scale."""
    rotated = _rotation(rows.dtype)(rows.reshape(-1, ROTATED_TOGETHER)).view(rows.shape)
    # Positive floats sort as their bits do, and the maximum of integers is five times as quick.
    peaks = rotated.abs().view(_SAME_BITS[rows.dtype]).amax(1, keepdim=True).view(rows.dtype)
    # A scale that is rounded to bf16 must not push the peak past 127.
    scales = peaks.div(_LARGEST - 1).clamp_(min=torch.finfo(rows.dtype).tiny)
    return rotated.mul_(1 / scales).round_().to(torch.int8), scales


@cache
def _rotation(dtype: torch.dtype) -> PackedMatrix:
    pair = torch.tensor([[1, 1], [1, -1]], dtype=dtype)
    return PackedMatrix(reduce(torch.kron, [pair] * int(math.log2(ROTATED_TOGETHER))))
