"""What every pretrained encoder offers."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from memeray.data.preprocessing import Example
from memeray.models.arrays import to_array
from memeray.models.hub import descriptions


class Backbone(nn.Module):
    """`forward` turns examples into features [batch, width]."""

    width: int
    rows_in_cache = sys.maxsize
    """With frozen matrices, a CPU's pass over more rows than this takes more memory, and more time for each."""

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

    def rows_at_once(self, most: int) -> int:
        return min(most, self.rows_in_cache) if self.device.type == "cpu" else most

    def precompute(self, examples: list[Example]) -> list[Example]:
        """Run the part that no training changes. `forward` takes the result."""
        return examples

    def embeddings(self, examples: list[Example]) -> list[Example]:
        """For the teacher and the probe, from examples that have been through `precompute`."""
        return [{"features": own} for own in to_array(self(examples).float())]

    def thinned(self, examples: Sequence[Example], seeds: np.ndarray | None, dropped: float) -> Sequence[Example]:
        """Each without that share of its patches, drawn from its own seed. Without seeds, as in scoring, all stay."""
        if seeds is None or not dropped:
            return examples
        return [self._with_fewer_patches(own, seed, dropped) for own, seed in zip(examples, seeds, strict=True)]

    def _with_fewer_patches(self, example: Example, seed: np.ndarray, dropped: float) -> Example:
        raise NotImplementedError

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
