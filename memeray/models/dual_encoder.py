"""An open_clip model as a backbone: a picture tower and a text tower, whose embeddings the head fuses."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from memeray.data.examples import in_batches
from memeray.data.preprocessing import Example, read_config
from memeray.data.randomness import random_part
from memeray.models.arrays import stack, to_array
from memeray.models.backbone import Backbone
from memeray.models.clip_layers import quicken
from memeray.models.heads import side_by_side
from memeray.models.hub import OPEN_CLIP
from memeray.models.linear import pack_when_frozen
from memeray.models.towers import image_tower, shorten_text, text_tower

_PATCHES_IN_CACHE, _LEAST_ROWS = 1600, 4
_USUAL_PATCH = (16, 16)
_RANDOM_FILLS = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_")


class _Unfilled(TorchFunctionMode):
    """open_clip takes seconds to draw random weights, every one of which its strict load then replaces."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _RANDOM_FILLS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _load_clip(folder: Path, side: int | None = None) -> Any:
    # The folder's own configuration names the activation: OpenAI's weights give wrong embeddings without QuickGELU.
    with _Unfilled():
        return open_clip.create_model(f"local-dir:{folder}", require_pretrained=True, force_image_size=side).eval()


class DualEncoder(Backbone):
    """With `top_blocks`, `precompute` runs all but that many blocks of each tower; with 0, it gives embeddings."""

    def __init__(
        self,
        folder: Path,
        top_blocks: int | None,
        side: int | None = None,
        max_tokens: int | None = None,
        is_quickened: bool = True,
    ) -> None:
        super().__init__(folder)
        self.clip = _load_clip(folder, side)
        self.top_blocks = top_blocks
        # Made again at every load, since open_clip's layout has no room for another size.
        self.resized = ["visual.positional_embedding", "visual.trunk.pos_embed"] if side else []
        if max_tokens:
            shorten_text(self.clip, max_tokens)
            self.resized += ["positional_embedding", "text.positional_embedding"]
        self.width = 2 * read_config(folder, OPEN_CLIP.config)["model_cfg"]["embed_dim"]
        self.rows_in_cache = max(_LEAST_ROWS, _PATCHES_IN_CACHE // _count_patches(self.clip.visual))
        pack_when_frozen(self.clip)
        if is_quickened:
            quicken(self.clip)

    def precompute(self, examples: list[Example]) -> list[Example]:
        if self.top_blocks is None:
            return examples
        pictures, texts, dtype = self.clip.encode_image, self.clip.encode_text, torch.float32
        if self.top_blocks:
            towers, dtype = (image_tower(self.clip), text_tower(self.clip)), self.stored_dtype
            pictures, texts = (partial(tower.below, top_blocks=self.top_blocks) for tower in towers)
        # The texts are shorter, and in passes as small their products would be a tenth slower.
        parts = in_batches(examples, self.rows_at_once(len(examples)))
        image = torch.cat([pictures(self._pixels(part)) for part in parts])
        return _rows(examples, image.to(dtype), texts(self._tokens(examples)).to(dtype))

    def embeddings(self, examples: list[Example]) -> list[Example]:
        return _rows(examples, *(own.float() for own in self._embed(examples)))

    def forward(self, examples: Sequence[Example]) -> Tensor:
        return side_by_side(*self._embed(examples))

    def _with_fewer_patches(self, example: Example, seed: np.ndarray, dropped: float) -> Example:
        first = image_tower(self.clip).first_patch
        kept = first + random_part(seed, len(example["image"]) - first, 1 - dropped)
        return example | {"image": example["image"][np.r_[:first, kept]]}

    def _embed(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        tokens = self._tokens(examples)
        if self.top_blocks is None:
            return self.clip.encode_image(self._pixels(examples)), self.clip.encode_text(tokens)
        image, text = stack(examples, "image", self.device), stack(examples, "text", self.device)
        if self.top_blocks:
            image = image_tower(self.clip).above(image, tokens, self.top_blocks)
            text = text_tower(self.clip).above(text, tokens, self.top_blocks)
        return image, text

    def is_tunable(self, parameter_name: str) -> bool:
        if parameter_name.removeprefix("clip.") in self.resized:
            return False
        if self.top_blocks is None:
            return parameter_name not in ("clip.logit_scale", "clip.logit_bias")
        if self.top_blocks == 0:
            return False
        parameter, towers = self.get_parameter(parameter_name), (image_tower(self.clip), text_tower(self.clip))
        return any(parameter is above for tower in towers for above in tower.parameters_above(self.top_blocks))

    def save(self, folder: Path, tuned: Mapping[str, Tensor]) -> None:
        changes = {name.removeprefix("clip."): tensor for name, tensor in tuned.items()}
        self._write(folder / OPEN_CLIP.weights[0], _load_clip(self.folder).state_dict() | changes)

    def _tokens(self, examples: Sequence[Example]) -> Tensor:
        return stack(examples, "tokens", self.device).long()

    def _pixels(self, examples: Sequence[Example]) -> Tensor:
        return self.normalised(stack(examples, "pixels", self.device))

    def normalised(self, pixels: Tensor) -> Tensor:
        """From [batch, side, side, 3] in 8 bits."""
        pixels, config = pixels.permute(0, 3, 1, 2).contiguous().float() / 255, self.clip.visual.preprocess_cfg
        mean, deviation = (pixels.new_tensor(config[name])[:, None, None] for name in ("mean", "std"))
        return (pixels - mean) / deviation


def _count_patches(visual: Any) -> int:
    stride = next((layer.stride for layer in visual.modules() if isinstance(layer, nn.Conv2d)), _USUAL_PATCH)
    return max(1, int(np.prod(np.floor_divide(visual.image_size, stride))))


def _rows(examples: list[Example], image: Tensor, text: Tensor) -> list[Example]:
    rows = zip(examples, to_array(image), to_array(text), strict=True)
    return [{"tokens": example["tokens"], "image": image, "text": text} for example, image, text in rows]
