"""Any Transformers text encoder as a backbone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForMaskedLM

from memeray.data.preprocessing import Example
from memeray.errors import UserError
from memeray.models.arrays import joined, stack, to_array
from memeray.models.backbone import Backbone
from memeray.models.hub import TRANSFORMERS
from memeray.models.linear import pack_when_frozen
from memeray.models.text_batches import Group, choose_attention, groups

_PROBE = [{"tokens": np.arange(3, 8)}]


class _Reached(Exception):
    """Ends a forward pass early, and carries the states that it had reached."""


def _load(kind: Any, folder: Path) -> Any:
    try:
        model, found = kind.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    except ValueError as error:
        raise UserError(f"Cannot load {folder} as a text encoder: {str(error).splitlines()[0]}") from None
    if model.config.is_encoder_decoder or hasattr(model.config, "image_size") or model.config.sub_configs:
        raise UserError(f"{folder} holds a {model.config.model_type} model. Name a text encoder, such as BERT.")
    if missing := sorted(name for name in found["missing_keys"] if not name.startswith("pooler")):
        advice = " DAPT needs the masked-language head; dapt.epochs=0 skips it." * (kind is AutoModelForMaskedLM)
        raise UserError(f"{folder} lacks {len(missing)} of its model's weights, such as {missing[0]}.{advice}")
    for name in ("pooler", "pooler_activation"):
        if hasattr(model, name):
            setattr(model, name, None)
    # Its own dropout would depend on which worker has which rows.
    return model.eval()


class _Text(Backbone):
    def __init__(self, folder: Path, kind: Any) -> None:
        super().__init__(folder)
        self.kind, self.encoder = kind, _load(kind, folder)
        self.width = self.encoder.config.hidden_size
        choose_attention(self.encoder)

    def save(self, folder: Path, tuned: Mapping[str, Tensor]) -> None:
        original = _load(self.kind, self.folder)
        tied = dict(original.named_parameters(remove_duplicate=False)).keys() - dict(original.named_parameters())
        weights = {name: tensor for name, tensor in original.state_dict().items() if name not in tied}
        changes = {name.removeprefix("encoder."): tensor for name, tensor in tuned.items()}
        self._write(folder / TRANSFORMERS.weights[0], weights | changes)

    def _groups(self, examples: Sequence[Example]) -> Iterator[Group]:
        return groups([example["tokens"] for example in examples], self.encoder.config, self.device)


class TextEncoder(_Text):
    """Its features are the mean of the tokens' final states. With `top_blocks=0`, `precompute` gives those."""

    def __init__(self, folder: Path, top_blocks: int | None) -> None:
        super().__init__(folder, AutoModel)
        self.top_blocks = top_blocks
        if top_blocks:
            self._find_blocks(top_blocks)
        pack_when_frozen(self.encoder)

    def precompute(self, examples: list[Example]) -> list[Example]:
        if self.top_blocks is None:
            return examples
        if self.top_blocks == 0:
            return self.embeddings(examples)
        states: dict[int, Tensor] = {}
        for group in self._groups(examples):
            below = group.unpadded(self._below(group.inputs)).to("cpu", self.stored_dtype)
            states |= dict(zip(group.places, below.split(group.lengths), strict=True))
        return [{"tokens": own["tokens"], "states": to_array(states[place])} for place, own in enumerate(examples)]

    def embeddings(self, examples: list[Example]) -> list[Example]:
        return [{"sentence": mean} for mean in to_array(self._means(examples))]

    def forward(self, examples: Sequence[Example]) -> Tensor:
        if self.top_blocks == 0:
            return stack(examples, "sentence", self.device)
        return self._means(examples)

    def is_tunable(self, parameter_name: str) -> bool:
        if not self.top_blocks:
            return self.top_blocks is None
        return parameter_name.startswith(tuple(f"encoder.{self._stack}.{number}." for number in self._top))

    def _means(self, examples: Sequence[Example]) -> Tensor:
        order, means = [], []
        for group in self._groups(examples):
            with self._only_top_blocks(examples, group) if "states" in examples[0] else nullcontext():
                states = group.unpadded(self.encoder(**group.inputs).last_hidden_state).float()
            order += group.places
            means += [own.mean(0) for own in states.split(group.lengths)]
        return torch.stack([means[place] for place in np.argsort(order)])

    def _find_blocks(self, top_blocks: int) -> None:
        """Models name their blocks differently, and some do more between them, so the cut is tried out."""
        depth = self.encoder.config.num_hidden_layers
        self._top = range(max(0, depth - top_blocks), depth)
        for name, module in self.encoder.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == depth:
                self._stack = name
                with torch.no_grad(), suppress(IndexError, RuntimeError, TypeError):
                    if torch.allclose(self._means(self.precompute(_PROBE)), self._means(_PROBE), atol=1e-5):
                        return
        raise UserError("This encoder cannot be cut between blocks. Set student.top_blocks to 0, or to null for all.")

    def _below(self, inputs: dict[str, Tensor]) -> Tensor:
        def stop(block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            raise _Reached(arguments[0])

        with self.encoder.get_submodule(self._stack)[self._top[0]].register_forward_pre_hook(stop):
            try:
                self.encoder(**inputs)
            except _Reached as reached:
                return reached.args[0]
        raise RuntimeError("The encoder did not run its blocks.")

    @contextmanager
    def _only_top_blocks(self, examples: Sequence[Example], group: Group) -> Iterator[None]:
        """The encoder's own pass still makes the masks and the position biases, which differ from model to model."""
        stored = joined([examples[place]["states"] for place in group.places], self.device)
        blocks, states = self.encoder.get_submodule(self._stack), group.padded(stored.float())
        self.encoder.set_submodule(self._stack, blocks[self._top[0] :])
        try:
            with blocks[self._top[0]].register_forward_pre_hook(lambda _, arguments: (states, *arguments[1:])):
                yield
        finally:
            self.encoder.set_submodule(self._stack, blocks)


class MaskedText(_Text):
    """The encoder with its masked-language head, for DAPT."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, AutoModelForMaskedLM)

    def word_logits(self, examples: Sequence[Example], masked: Sequence[np.ndarray]) -> Tensor:
        """[all masked positions, vocabulary]."""
        logits: dict[int, Tensor] = {}
        for group in self._groups(examples):
            own = [masked[place] for place in group.places]
            logits |= dict(zip(group.places, self._logits_at(own, group).split(list(map(len, own))), strict=True))
        return torch.cat([logits[place] for place in range(len(examples))])

    def _logits_at(self, masked: list[np.ndarray], group: Group) -> Tensor:
        starts = np.cumsum(group.lengths) - group.lengths
        places = np.concatenate([start + own for start, own in zip(starts, masked, strict=True)])

        def keep_masked(encoder: nn.Module, arguments: Any, output: Any) -> None:
            output.last_hidden_state = group.unpadded(output.last_hidden_state)[places][None]

        with self.encoder.base_model.register_forward_hook(keep_masked):
            return self.encoder(**group.inputs).logits[0]
