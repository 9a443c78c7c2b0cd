"""Which encoder reads the memes. The driver plans with this, so torch is imported only to load one."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from memeray.config.settings import Architecture
from memeray.data.preprocessing import ClipPreprocessor, Preprocessor, TextPreprocessor, ViltPreprocessor
from memeray.models.hub import OPEN_CLIP, TRANSFORMERS, Format

if TYPE_CHECKING:
    from memeray.models.backbone import Backbone


@dataclass(frozen=True)
class Encoder:
    architecture: Architecture
    short_side: int | None = None
    top_blocks: int | None = None
    """Blocks above the part that is frozen and computed once. 0 leaves only embeddings; None freezes nothing."""
    max_tokens: int | None = None

    @property
    def has_frozen_part(self) -> bool:
        return self.top_blocks is not None

    @property
    def format(self) -> Format:
        return OPEN_CLIP if self.architecture == "dual_encoder" else TRANSFORMERS

    def preprocessor(self, folder: Path) -> Preprocessor:
        if self.architecture == "vilt":
            assert self.short_side
            return ViltPreprocessor(folder, self.short_side)
        if self.architecture == "text":
            assert self.max_tokens
            return TextPreprocessor(folder, self.max_tokens)
        return ClipPreprocessor(folder, self.short_side, self.max_tokens)

    def load(self, folder: Path) -> "Backbone":
        if self.architecture == "vilt":
            from memeray.models.vilt import Vilt

            return Vilt(folder)
        if self.architecture == "text":
            from memeray.models.text_encoder import TextEncoder

            return TextEncoder(folder, self.top_blocks)
        from memeray.models.dual_encoder import DualEncoder

        return DualEncoder(folder, self.top_blocks, self.short_side, self.max_tokens)

    def load_for_dapt(self, folder: Path) -> "Backbone":
        """With its masked-language head, and so with `word_logits`."""
        if self.architecture == "vilt":
            from memeray.models.vilt import MaskedVilt

            return MaskedVilt(folder)
        from memeray.models.text_encoder import MaskedText

        return MaskedText(folder)
