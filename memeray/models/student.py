"""The student: a backbone and a head, scored in one forward pass."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from torch import Tensor, nn

from memeray.data.preprocessing import Example
from memeray.models.backbone import Backbone
from memeray.models.bitfit import unfreeze_bitfit
from memeray.models.heads import Head, HeadShape


class Student(nn.Module):
    def __init__(self, backbone: Backbone, head: HeadShape, tuning: Literal["bitfit", "full", "none"]) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_(tuning == "full")
        if tuning == "bitfit":
            unfreeze_bitfit(backbone)
        for name, parameter in backbone.named_parameters():
            if parameter.requires_grad and not backbone.is_tunable(name):
                parameter.requires_grad_(False)
        self.head = Head(backbone.width, head)

    def forward(self, examples: Sequence[Example], seeds: np.ndarray | None = None) -> Tensor:
        """Logits [batch, classes], from examples that have been through the backbone's `precompute`."""
        return self.head(self.backbone(examples), seeds)
