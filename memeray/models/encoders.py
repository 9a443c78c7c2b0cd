"""Which encoder reads the memes. The driver plans with this, so torch is imported only to load one."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from memeray.config.settings import Architecture
from memeray.data.preprocessing import ClipPreprocessor, Preprocessor, TextPreprocessor, ViltPreprocessor

if TYPE_CHECKING:
    from memeray.models.backbone import Backbone


@dataclass(frozen=True)
class Encoder:
    architecture: Architecture | Literal["text"]
    short_side: int | None = None
    top_blocks: int | None = None
    """Blocks above the part that is frozen and computed once. 0 leaves only embeddings; None freezes nothing."""

    @property
    def has_frozen_part(self) -> bool:
        return self.top_blocks is not None

    def settings(self) -> dict[str, Any]:
        return dict(vars(self))

    def preprocessor(self, folder: Path) -> Preprocessor:
        if self.architecture == "vilt":
            return ViltPreprocessor(folder, self.short_side)
        return TextPreprocessor(folder) if self.architecture == "text" else ClipPreprocessor(folder, self.short_side)

    def load(self, folder: Path) -> "Backbone":
        if self.architecture == "vilt":
            from memeray.models.vilt import Vilt

            return Vilt(folder)
        if self.architecture == "text":
            from memeray.models.text_encoder import TextEncoder

            return TextEncoder(folder)
        from memeray.models.dual_encoder import DualEncoder

        return DualEncoder(folder, self.top_blocks, self.short_side)
