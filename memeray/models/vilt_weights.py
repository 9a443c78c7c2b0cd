"""ViLT checkpoints in the hub's layout, read into Transformers' own modules."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import ViltConfig

from memeray.errors import UserError
from memeray.models.hub import TRANSFORMERS

WORD_EMBEDDINGS = "vilt.embeddings.text_embeddings.word_embeddings.weight"
DECODER = "mlm_score.decoder.weight"
_AS_RELEASED = {
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "max_image_length": -1,
}


def read_vilt_config(folder: Path) -> ViltConfig:
    config = ViltConfig.from_json_file(folder / "config.json")
    for name, released in _AS_RELEASED.items():
        if getattr(config, name) != released:
            raise UserError(f"{folder}/config.json sets {name}, which memeray's ViLT runs only as {released!r}.")
    return config


def read_vilt_weights(folder: Path) -> dict[str, Tensor]:
    """Under the names of `ViltForMaskedLM`, whichever class and version of Transformers saved them."""
    file = TRANSFORMERS.weights_in(folder)
    assert file is not None
    if file.suffix == ".safetensors":
        stored = safetensors.torch.load_file(file)
    else:
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    prefix = "" if WORD_EMBEDDINGS in stored else "vilt."
    weights = {prefix + name: tensor.float() for name, tensor in stored.items() if tensor.is_floating_point()}
    # The released checkpoint's name for the decoder's bias, which Transformers 5 would leave at zero.
    if "mlm_score.bias" in weights:
        weights["mlm_score.decoder.bias"] = weights.pop("mlm_score.bias")
    return weights


def assign(module: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
    """Fill a module made on the meta device. A missing weight is an error, never a silent random one."""
    names = list(module.state_dict())
    if missing := [name for name in names if name not in weights]:
        advice = " DAPT needs the masked-language head; dapt.epochs=0 skips it." if "mlm_" in missing[0] else ""
        raise UserError(f"{folder} lacks {len(missing)} of ViLT's weights, such as {missing[0]}.{advice}")
    module.load_state_dict({name: weights[name] for name in names}, assign=True)
    for part in module.modules():
        # Position and segment numbers, which only the stock forward pass reads.
        for name, _ in list(part.named_buffers(recurse=False)):
            delattr(part, name)
