"""Quicker passes through the plain layers of open_clip and timm. They change a result only by rounding."""

from functools import partial
from typing import Any

import open_clip.transformer as clip
import timm.layers as timm
from torch import Tensor, nn

from memeray.models.attention import Packing, attend, attend_from_one
from memeray.models.linear import linear


def quicken(model: nn.Module) -> None:
    for layer in model.modules():
        if forward := _quicker(layer):
            layer.forward = partial(forward, layer)


def _quicker(layer: Any) -> Any:
    kind = type(layer)
    if kind is timm.Attention and type(layer.q_norm) is nn.Identity and layer.gate is None:
        return _timm_attention
    if kind is timm.Mlp and type(layer.fc1) is nn.Linear and _is_gelu(layer.act):
        return _timm_mlp
    if kind is timm.AttentionPoolLatent and _is_plain_pooling(layer):
        return _timm_pooling
    if kind is clip.ResidualAttentionBlock and not hasattr(layer, "ln_1_kv"):
        return _clip_block
    return None


def _is_gelu(activation: Any) -> bool:
    return type(activation) is timm.GELU or (type(activation) is nn.GELU and activation.approximate == "none")


def _is_plain_pooling(pooling: Any) -> bool:
    has_extras = pooling.pos_embed is not None or type(pooling.q_norm) is not nn.Identity
    return pooling.latent_len == 1 and pooling.mlp is not None and pooling.kv.bias is not None and not has_extras


def _attended(qkv: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """[batch, length, 3 × width] to [batch, length, width]."""
    batch, length, _ = qkv.shape
    packing = Packing([length] * batch, qkv.device, mask)
    return attend(qkv.view(batch * length, 3, heads, -1), packing).view(batch, length, -1)


def _timm_attention(layer: Any, states: Tensor, attn_mask: None = None, is_causal: bool = False) -> Tensor:
    """Over a picture's patches, which no mask hides."""
    return layer.proj(layer.norm(_attended(layer.qkv(states), layer.num_heads)))


def _timm_mlp(layer: Any, states: Tensor) -> Tensor:
    return layer.fc2(layer.norm(linear(states, layer.fc1, gelu=True)))


def _timm_pooling(layer: Any, states: Tensor, attn_mask: None = None) -> Tensor:
    """SigLIP's, in which one learnt query reads the patches."""
    query = layer.q(layer.latent[0]).unflatten(1, (layer.num_heads, -1)).expand(len(states), -1, -1)
    pooled = layer.proj(attend_from_one(query, states, layer.kv.weight, layer.kv.bias))
    return pooled + layer.mlp(layer.norm(pooled))


def _clip_block(block: Any, states: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    if attn_mask is not None and not (attn_mask.ndim == 2 and attn_mask.is_floating_point()):
        return type(block).forward(block, states, attn_mask=attn_mask)
    context = _attended(linear(block.ln_1(states), block.attn), block.attn.num_heads, attn_mask)
    states = states + block.ls_1(block.attn.out_proj(context))
    mlp, normed = block.mlp, block.ln_2(states)
    return states + block.ls_2(mlp.c_proj(linear(normed, mlp.c_fc, gelu=True)) if _is_gelu(mlp.gelu) else mlp(normed))
