"""How a batch of texts goes through a Transformers encoder: end to end, or else in groups of about one length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from memeray.models.attention import Packing, attend

_END_TO_END = "memeray"
# Those whose blocks know of positions and of other tokens only through plain attention.
_PLAIN = ("bert", "distilbert", "roberta", "xlm-roberta")
# Padding tokens that cost about as much as one more pass through the blocks.
_SPARE_TOKENS = {"cpu": 128, "cuda": 4096}
# oneDNN builds and keeps a kernel for each shape that it meets.
_TOKENS_IN_STEPS_OF = 32


@dataclass(frozen=True)
class Group:
    places: list[int]
    """Of its texts, in the batch."""
    lengths: list[int]
    inputs: dict[str, Any]
    """The encoder's arguments."""
    token_places: Tensor
    """Of its texts' tokens, among the padded ones."""

    def unpadded(self, states: Tensor) -> Tensor:
        """[rows, length, width] to [tokens, width]."""
        return states.flatten(0, 1).index_select(0, self.token_places)

    def padded(self, states: Tensor) -> Tensor:
        shape = self.inputs["input_ids"].shape
        return (
            states.new_zeros(shape.numel(), states.shape[1]).index_copy(0, self.token_places, states).view(*shape, -1)
        )


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, packing: Packing, **rest: Any) -> Any:
    qkv = torch.stack([own[0].transpose(0, 1) for own in (query, key, value)], dim=1)
    return attend(qkv, packing)[None], None


AttentionInterface.register(_END_TO_END, _attention)


def choose_attention(encoder: Any) -> None:
    if encoder.config.model_type in _PLAIN and not getattr(encoder.config, "is_decoder", False):
        encoder.set_attn_implementation(_END_TO_END)
    elif not torch.cuda.is_available():
        # On a CPU, SDPA's backward pass took 40% of a step.
        encoder.set_attn_implementation("eager")


def by_length(lengths: Sequence[int], spare: int) -> list[list[int]]:
    """Places among `lengths`, in groups that each need at most `spare` tokens of padding."""
    groups: list[list[int]] = []
    padding = 0
    for place in np.argsort(lengths, kind="stable")[::-1].tolist():
        if not groups or (padding := padding + lengths[groups[-1][0]] - lengths[place]) > spare:
            groups.append([])
            padding = 0
        groups[-1].append(place)
    return groups


def groups(texts: Sequence[np.ndarray], config: Any, device: torch.device) -> Iterator[Group]:
    lengths, is_packed = list(map(len, texts)), config._attn_implementation == _END_TO_END
    for places in by_length(lengths, sum(lengths) ** 2 if is_packed else _SPARE_TOKENS[device.type]):
        rows, own = [torch.from_numpy(texts[place]).long() for place in places], [lengths[place] for place in places]
        if is_packed:
            first = config.pad_token_id + 1 if "roberta" in config.model_type else 0
            filled = own + [1] * (-sum(own) % _TOKENS_IN_STEPS_OF if len(own) > 1 else 0)
            positions = torch.cat([torch.arange(first, first + length) for length in filled])
            tokens = F.pad(torch.cat(rows), (0, len(filled) - len(own)))
            tensors = {"input_ids": tokens[None], "position_ids": positions[None]}
            token_places, options = torch.arange(sum(own)), {"packing": Packing(filled, device)}
        else:
            mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
            tokens = pad_sequence(rows, batch_first=True, padding_value=config.pad_token_id or 0)
            tensors = {"input_ids": tokens, "attention_mask": mask}
            token_places, options = mask.flatten().nonzero()[:, 0], {}
        inputs = {name: tensor.to(device) for name, tensor in tensors.items()} | options
        yield Group(places, own, inputs, token_places.to(device))
