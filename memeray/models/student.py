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
    def __init__(
        self, backbone: Backbone, head: HeadShape, tuning: Literal["bitfit", "full", "none"], patch_drop: float = 0.0
    ) -> None:
        super().__init__()
        self.patch_drop = patch_drop
        self.backbone = backbone.requires_grad_(tuning == "full")
        if tuning == "bitfit":
            unfreeze_bitfit(backbone)
        for name, parameter in backbone.named_parameters():
            if parameter.requires_grad and not backbone.is_tunable(name):
                parameter.requires_grad_(False)
        self.head = Head(backbone.width, head)

    def rows_at_once(self, most: int) -> int:
        """In training. A matrix's gradient is added up once a pass, and a head alone is too small to matter."""
        tuned = [parameter for parameter in self.backbone.parameters() if parameter.requires_grad]
        return self.backbone.rows_at_once(most) if {parameter.ndim for parameter in tuned} == {1} else most

    def forward(self, examples: Sequence[Example], seeds: np.ndarray | None = None) -> Tensor:
        """Logits [batch, classes], from examples that have been through the backbone's `precompute`."""
        return self.head(self.backbone(self.backbone.thinned(examples, seeds, self.patch_drop)), seeds)
