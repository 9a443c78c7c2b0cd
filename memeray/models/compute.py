"""The device and the precision that a process computes with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from memeray.config.settings import Precision
from memeray.models.linear import multiply_in_int8

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype
    int8: bool = False
    """For the products with frozen weights."""

    @classmethod
    def find(cls, precision: Precision, device: torch.device | None = None) -> "Compute":
        # CUDA reads the variable only once, which may have been before the worker set it.
        has_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.is_available()
        device = device or torch.device("cuda" if has_gpu else "cpu")
        bf16 = precision == "bf16" or (precision != "float32" and _has_bf16(device))
        # Without VNNI, x86 overflows on 8 bits.
        int8 = precision == "int8" and device.type == "cpu" and torch.cpu._is_vnni_supported()
        return cls(device, torch.bfloat16 if bf16 else torch.float32, int8)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        with torch.no_grad(), self.autocast():
            yield

    def place(self, model: Module) -> Module:
        """Move `model` to the device. Frozen matrices are rounded once here, where autocast would at every step."""
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                is_matrix = name == "in_proj_weight" or (name == "weight" and isinstance(module, nn.Linear | nn.Conv2d))
                dtype = self.dtype if is_matrix and not parameter.requires_grad else parameter.dtype
                # Copying even the rest lets go of the memory-mapped checkpoint.
                parameter.data = parameter.data.to(self.device, dtype, copy=True)
        if self.int8:
            multiply_in_int8(model)
        return model.to(self.device)


def _has_bf16(device: torch.device) -> bool:
    """Without instructions for it bf16 is emulated, and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
