"""Any Transformers text encoder as a backbone, run on groups of texts of about one length."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForMaskedLM

from memeray.data.preprocessing import Example, by_length
from memeray.errors import UserError
from memeray.models.backbone import Backbone, from_array, stack, to_array
from memeray.models.hub import TRANSFORMERS
from memeray.models.linear import pack_when_frozen

# Padding tokens that cost about as much as one more pass through the blocks.
_SPARE_TOKENS = {"cpu": 128, "cuda": 4096}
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

    def save(self, folder: Path, tuned: Mapping[str, Tensor]) -> None:
        original = _load(self.kind, self.folder)
        tied = dict(original.named_parameters(remove_duplicate=False)).keys() - dict(original.named_parameters())
        weights = {name: tensor for name, tensor in original.state_dict().items() if name not in tied}
        changes = {name.removeprefix("encoder."): tensor for name, tensor in tuned.items()}
        self._write(folder / TRANSFORMERS.weights[0], weights | changes)

    def _groups(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """Each group's places among the examples, and the encoder's arguments."""
        lengths = [len(example["tokens"]) for example in examples]
        for places in by_length(lengths, _SPARE_TOKENS[self.device.type]):
            rows = [torch.from_numpy(examples[place]["tokens"]).long() for place in places]
            tokens = pad_sequence(rows, batch_first=True, padding_value=self.encoder.config.pad_token_id or 0)
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            yield places, {"input_ids": tokens.to(self.device), "attention_mask": mask.to(self.device)}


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
        dtype = torch.bfloat16 if torch.is_autocast_enabled(self.device.type) else torch.float32
        computed: dict[int, Example] = {}
        for places, inputs in self._groups(examples):
            for place, states in zip(places, to_array(self._below(inputs).to(dtype)), strict=True):
                tokens = examples[place]["tokens"]
                computed[place] = {"tokens": tokens, "states": states[: len(tokens)]}
        return [computed[place] for place in range(len(examples))]

    def embeddings(self, examples: list[Example]) -> list[Example]:
        return [{"sentence": mean} for mean in to_array(self._means(examples))]

    def forward(self, examples: Sequence[Example]) -> Tensor:
        if self.top_blocks == 0:
            return stack(examples, "sentence", self.device)
        return self._means(examples)

    def pooled(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state.float()
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)

    def is_tunable(self, parameter_name: str) -> bool:
        if not self.top_blocks:
            return self.top_blocks is None
        return parameter_name.startswith(tuple(f"encoder.{self._stack}.{number}." for number in self._top))

    def _means(self, examples: Sequence[Example]) -> Tensor:
        order, means = [], []
        for places, inputs in self._groups(examples):
            order += places
            if "states" not in examples[0]:
                means.append(self.pooled(**inputs))
                continue
            states = [from_array(examples[place]["states"], self.device).float() for place in places]
            with self._only_top_blocks(pad_sequence(states, batch_first=True)):
                means.append(self.pooled(**inputs))
        return torch.cat(means)[np.argsort(order)]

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
    def _only_top_blocks(self, states: Tensor) -> Iterator[None]:
        """The encoder's own pass still makes the masks and the position biases, which differ from model to model."""
        blocks = self.encoder.get_submodule(self._stack)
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
        for places, inputs in self._groups(examples):
            own = [masked[place] for place in places]
            logits |= dict(zip(places, self._logits_at(own, inputs).split(list(map(len, own))), strict=True))
        return torch.cat([logits[place] for place in range(len(examples))])

    def _logits_at(self, masked: list[np.ndarray], inputs: dict[str, Tensor]) -> Tensor:
        rows = np.repeat(np.arange(len(masked)), list(map(len, masked)))

        def keep_masked(encoder: nn.Module, arguments: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[rows, np.concatenate(masked)][None]

        with self.encoder.base_model.register_forward_hook(keep_masked):
            return self.encoder(**inputs).logits[0]
