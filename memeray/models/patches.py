"""The patches of a batch of pictures of any sizes, cut on the device in a few operations."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from memeray.data.preprocessing import Example
from memeray.models.arrays import from_array, joined


def grid(example: Example, side: int) -> tuple[int, int]:
    """Rows and columns of patches."""
    return example["pixels"].shape[0] // side, example["pixels"].shape[1] // side


class Patches:
    """Picture by picture, then row by row. An example's `patches` names the only ones to keep."""

    def __init__(self, examples: Sequence[Example], side: int) -> None:
        self.examples, self.side = examples, side
        grids = np.array([grid(example, side) for example in examples])
        areas = grids.prod(1)
        kept = [example.get("patches", np.arange(area)) for example, area in zip(examples, areas, strict=True)]
        self.counts = np.array(list(map(len, kept)))
        self.rows, self.columns = grids.repeat(self.counts, axis=0).T
        self.row, self.column = np.divmod(np.concatenate(kept), self.columns)
        self.before = (np.cumsum(areas) - areas).repeat(self.counts)

    def pixels(self, device: torch.device) -> Tensor:
        """[patches, 3, side, side] in 8 bits."""
        side = self.side
        # A strip is one row of one patch.
        strips = joined([example["pixels"].reshape(-1, side, 3) for example in self.examples], device)
        first = (self.before + self.row * self.columns) * side + self.column
        wanted = from_array((first[:, None] + self.columns[:, None] * np.arange(side)).ravel(), device)
        return strips.index_select(0, wanted).view(-1, side, side, 3).permute(0, 3, 1, 2)

    def interpolated(self, square: Tensor) -> Tensor:
        """Each patch's own [patches, width], were `square` [cells, width] resized bilinearly to its picture's grid."""
        cells = int(len(square) ** 0.5)
        shares = np.stack([self.row, self.column]) / np.maximum(np.stack([self.rows, self.columns]) - 1, 1)
        centres = from_array((shares * (cells - 1)).astype(np.float32), square.device)
        down, across = (1 - (centres[..., None] - torch.arange(cells, device=square.device)).abs()).relu()
        with torch.autocast(square.device.type, enabled=False):
            return (down[:, :, None] * across[:, None]).flatten(1) @ square
