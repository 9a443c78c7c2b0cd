"""An open_clip model as a backbone: a picture tower and a text tower, whose embeddings the head fuses."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
from timm.layers import Attention, AttentionPoolLatent
from torch import Tensor, nn

from memeray.data.preprocessing import Example, read_config
from memeray.models.attention import Packing, attend, attend_from_one
from memeray.models.backbone import Backbone, stack, to_array
from memeray.models.heads import side_by_side
from memeray.models.hub import OPEN_CLIP
from memeray.models.linear import pack_when_frozen
from memeray.models.towers import image_tower, shorten_text, text_tower


def _load_clip(folder: Path, side: int | None = None) -> Any:
    # The folder's own configuration names the activation: OpenAI's weights give wrong embeddings without QuickGELU.
    return open_clip.create_model(f"local-dir:{folder}", require_pretrained=True, force_image_size=side).eval()


class DualEncoder(Backbone):
    """With `top_blocks`, `precompute` runs all but that many blocks of each tower; with 0, it gives embeddings."""

    def __init__(
        self,
        folder: Path,
        top_blocks: int | None,
        side: int | None = None,
        max_tokens: int | None = None,
        packs_attention: bool = True,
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
        pack_when_frozen(self.clip)
        for module in self.clip.modules() if packs_attention else ():
            if type(module) is Attention and type(module.q_norm) is nn.Identity and module.gate is None:
                module.forward = partial(_forward_attention, module)  # type: ignore[method-assign]
            elif type(module) is AttentionPoolLatent and _is_plain(module):
                module.forward = partial(_forward_pooling, module)  # type: ignore[method-assign]

    def precompute(self, examples: list[Example]) -> list[Example]:
        if self.top_blocks is None:
            return examples
        pixels, tokens = self._pixels(examples), self._tokens(examples)
        if self.top_blocks == 0:
            image, text = self.clip.encode_image(pixels).float(), self.clip.encode_text(tokens).float()
        else:
            image = image_tower(self.clip).below(pixels, self.top_blocks).to(self.stored_dtype)
            text = text_tower(self.clip).below(tokens, self.top_blocks).to(self.stored_dtype)
        return _rows(examples, image, text)

    def embeddings(self, examples: list[Example]) -> list[Example]:
        return _rows(examples, *(own.float() for own in self._embed(examples)))

    def forward(self, examples: Sequence[Example]) -> Tensor:
        return side_by_side(*self._embed(examples))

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
        pixels = pixels.float() / 255
        mean, deviation = (pixels.new_tensor(self.clip.visual.preprocess_cfg[name]) for name in ("mean", "std"))
        return ((pixels - mean) / deviation).permute(0, 3, 1, 2)


def _rows(examples: list[Example], image: Tensor, text: Tensor) -> list[Example]:
    rows = zip(examples, to_array(image), to_array(text), strict=True)
    return [{"tokens": example["tokens"], "image": image, "text": text} for example, image, text in rows]


def _forward_attention(layer: Attention, states: Tensor, attn_mask: None = None, is_causal: bool = False) -> Tensor:
    """timm's attention over a picture's patches, which no mask hides."""
    pictures, patches, _ = states.shape
    qkv = layer.qkv(states).view(pictures * patches, 3, layer.num_heads, layer.head_dim)
    context = attend(qkv, Packing([patches] * pictures, states.device))
    return layer.proj(layer.norm(context.view(pictures, patches, -1)))


def _is_plain(pooling: AttentionPoolLatent) -> bool:
    has_extras = pooling.pos_embed is not None or type(pooling.q_norm) is not nn.Identity
    return pooling.latent_len == 1 and pooling.mlp is not None and pooling.kv.bias is not None and not has_extras


def _forward_pooling(layer: Any, states: Tensor, attn_mask: None = None) -> Tensor:
    """SigLIP's pooling, in which one learnt query reads the patches."""
    query = layer.q(layer.latent[0]).unflatten(1, (layer.num_heads, -1)).expand(len(states), -1, -1)
    pooled = layer.proj(attend_from_one(query, states, layer.kv.weight, layer.kv.bias))
    return pooled + layer.mlp(layer.norm(pooled))
