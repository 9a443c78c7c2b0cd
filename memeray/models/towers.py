"""open_clip's towers, each taken apart into what comes before its blocks, the blocks, and what comes after."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from open_clip.transformer import ResidualAttentionBlock, Transformer, VisionTransformer, text_global_pool
from timm.models import vision_transformer as timm
from torch import Tensor, nn
from torch.nn import functional as F

from memeray.errors import UserError
from memeray.models.attention import attend_from_one

_UNSUPPORTED = "This open_clip model cannot be cut between blocks. Set student.top_blocks to 0, or to null for all."


@dataclass(frozen=True)
class Tower:
    embed: Callable[[Tensor], Tensor]
    blocks: list[nn.Module]
    pool: Callable[[Tensor, Tensor], Tensor]
    """From the states that enter the last block, and the text's tokens."""
    pooling_parts: list[nn.Module | Tensor | None]
    block_options: dict[str, Any] = field(default_factory=dict)
    first_patch: int = 0
    """How many class tokens come before a picture's patches."""

    def below(self, inputs: Tensor, top_blocks: int) -> Tensor:
        return self._run(self.embed(inputs), self.blocks[:-top_blocks])

    def above(self, states: Tensor, tokens: Tensor, top_blocks: int) -> Tensor:
        return self.pool(self._run(states.float(), self.blocks[-top_blocks:-1]), tokens)

    def parameters_above(self, top_blocks: int) -> list[Tensor]:
        parts = [part for part in (*self.blocks[-top_blocks:], *self.pooling_parts) if part is not None]
        return [tensor for part in parts for tensor in ([part] if isinstance(part, Tensor) else part.parameters())]

    def _run(self, states: Tensor, blocks: list[nn.Module]) -> Tensor:
        for block in blocks:
            states = block(states, **self.block_options)
        return states


def image_tower(clip: Any) -> Tower:
    visual: Any = clip.visual
    if isinstance(visual, VisionTransformer):
        return Tower(
            embed=visual._embeds,
            blocks=list(visual.transformer.resblocks),
            pool=lambda states, _: _project(visual._pool(visual.transformer.resblocks[-1](states))[0], visual.proj),
            pooling_parts=[visual.attn_pool, visual.ln_post, visual.proj],
            first_patch=1,
        )
    trunk: Any = getattr(visual, "trunk", None)
    if type(trunk) is not timm.VisionTransformer:
        raise UserError(_UNSUPPORTED)
    return Tower(
        embed=lambda pixels: trunk.norm_pre(trunk._pos_embed(trunk.patch_embed(pixels))),
        blocks=list(trunk.blocks),
        pool=lambda states, _: visual.head(trunk.forward_head(trunk.norm(trunk.blocks[-1](states)))),
        pooling_parts=[trunk.norm, trunk.attn_pool, trunk.fc_norm, trunk.head, visual.head],
        first_patch=trunk.num_prefix_tokens,
    )


def _text_parts(clip: Any, refusal: str) -> tuple[Any, str]:
    """What holds them, and how their names begin: the original CLIP class keeps them on itself."""
    text, prefix = (clip.text, "") if hasattr(clip, "text") else (clip, "text_")
    is_plain = getattr(text, "cls_emb", None) is None and not getattr(text, "use_pad_mask", False)
    if not (is_plain and isinstance(getattr(text, "transformer", None), Transformer)):
        raise UserError(refusal)
    return text, prefix


def shorten_text(clip: Any, tokens: int) -> None:
    """Changes nothing for a text that fits, where no token looks ahead. SigLIP's do, and need their padding."""
    refusal = "This open_clip model reads its texts' padding too, as SigLIP does. Leave student.max_tokens unset."
    text, prefix = _text_parts(clip, refusal)
    if text.attn_mask is None or getattr(text, f"{prefix}pool_type") not in ("argmax", "eos"):
        raise UserError(refusal)
    text.positional_embedding = nn.Parameter(text.positional_embedding.data[:tokens].clone())
    text.attn_mask = text.attn_mask[:tokens, :tokens]


def text_tower(clip: Any) -> Tower:
    text, prefix = _text_parts(clip, _UNSUPPORTED)
    pool_type, eos_id = getattr(text, f"{prefix}pool_type"), getattr(text, f"{prefix}eos_id", None)
    pick = partial(text_global_pool, pool_type=pool_type, eos_token_id=eos_id)
    last = text.transformer.resblocks[-1]

    def pool(states: Tensor, tokens: Tensor) -> Tensor:
        if type(last) is ResidualAttentionBlock and pool_type in ("first", "last", "argmax", "eos"):
            pooled = text.ln_final(_block_at_one_token(last, states, partial(pick, text=tokens), text.attn_mask))
        else:
            pooled = pick(text.ln_final(last(states, attn_mask=text.attn_mask)), tokens)
        return _project(pooled, text.text_projection)

    return Tower(
        embed=lambda tokens: text.token_embedding(tokens) + text.positional_embedding,
        blocks=list(text.transformer.resblocks),
        pool=pool,
        pooling_parts=[text.ln_final, text.text_projection],
        block_options={"attn_mask": text.attn_mask},
    )


def _block_at_one_token(block: Any, states: Tensor, pick: Callable[[Tensor], Tensor], mask: Tensor | None) -> Tensor:
    """`pick(block(states))`, without the work on the tokens that `pick` drops."""
    normed, layer, width = block.ln_1(states), block.attn, states.shape[-1]
    weight, bias = layer.in_proj_weight, layer.in_proj_bias
    query = F.linear(pick(normed), weight[:width], bias[:width]).unflatten(1, (layer.num_heads, -1))
    own_mask = 0.0 if mask is None else pick(mask.expand(len(states), -1, -1))[:, None]
    context = attend_from_one(query, normed, weight[width:], bias[width:], own_mask)
    picked = pick(states) + block.ls_1(layer.out_proj(context))
    return picked + block.ls_2(block.mlp(block.ln_2(picked)))


def _project(pooled: Tensor, projection: nn.Module | Tensor | None) -> Tensor:
    if projection is None:
        return pooled
    return pooled @ projection if isinstance(projection, Tensor) else projection(pooled)
