"""What every pretrained encoder offers."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from memeray.data.preprocessing import Example
from memeray.models.hub import descriptions


class Backbone(nn.Module):
    """`forward` turns examples into features [batch, width]."""

    width: int

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def stored_dtype(self) -> torch.dtype:
        """Of the activations that `precompute` gives."""
        return torch.bfloat16 if torch.is_autocast_enabled(self.device.type) else torch.float32

    def precompute(self, examples: list[Example]) -> list[Example]:
        """Run the part that no training changes. `forward` takes the result."""
        return examples

    def embeddings(self, examples: list[Example]) -> list[Example]:
        """For the teacher and the probe, from examples that have been through `precompute`."""
        return [{"features": own} for own in to_array(self(examples).float())]

    def is_tunable(self, parameter_name: str) -> bool:
        """Whether the parameter lies above that part, on the way to the features."""
        return True

    def save(self, folder: Path, tuned: Mapping[str, Tensor]) -> None:
        """Write the model in its own library's layout, with `tuned` over the weights that it was loaded from.

        Those are read again, since the frozen ones in memory may have been rounded to bf16.
        """
        raise NotImplementedError

    def _write(self, weights_file: Path, weights: Mapping[str, Tensor]) -> None:
        weights_file.parent.mkdir(parents=True, exist_ok=True)
        for file in descriptions(self.folder):
            shutil.copyfile(file, weights_file.parent / file.name)
        save_tensors(weights_file, weights)


def save_tensors(file: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # safetensors makes its files private, which would lock colleagues out of a shared store.
    file.touch()
    mode = file.stat().st_mode
    safetensors.torch.save_file(on_host, file, metadata={"format": "pt", **metadata})
    file.chmod(mode)


def to_array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bf16, so its bits travel as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def from_array(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array).to(device)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


def stack(examples: Sequence[Example], name: str, device: torch.device) -> Tensor:
    return from_array(np.stack([example[name] for example in examples]), device)
