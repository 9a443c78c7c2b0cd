"""Between NumPy's arrays and a device's tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from memeray.data.preprocessing import Example


def to_array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bf16, so its bits travel as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def joined(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Along their first axis. From pinned memory, the copy to a GPU does not wait for the work before it."""
    shape, dtype = (sum(map(len, arrays)), *arrays[0].shape[1:]), getattr(torch, arrays[0].dtype.name)
    on_host = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=on_host.numpy())
    return on_host.view(torch.bfloat16 if dtype == torch.int16 else dtype).to(device, non_blocking=True)


def from_array(array: np.ndarray, device: torch.device) -> Tensor:
    return joined([array], device)


def stack(examples: Sequence[Example], name: str, device: torch.device) -> Tensor:
    return joined([example[name][None] for example in examples], device)
