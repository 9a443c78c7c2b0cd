"""Small models with random weights, saved in the hub's layouts, so that the demo downloads nothing."""

import json
from collections.abc import Sequence
from pathlib import Path

import open_clip
import torch
from transformers import BertConfig, BertForMaskedLM, BertTokenizer, ViltConfig, ViltForMaskedLM

from memeray.models.backbone import save_tensors
from memeray.models.hub import OPEN_CLIP


def write_tokenizer(folder: Path, words: Sequence[str]) -> int:
    """Returns the size of the vocabulary."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    return len(tokens)


def write_small_vilt(folder: Path, words: Sequence[str], width: int = 128, blocks: int = 4) -> None:
    torch.manual_seed(0)
    config = ViltConfig(
        vocab_size=write_tokenizer(folder, words),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=blocks,
        num_attention_heads=4,
        image_size=96,
        patch_size=16,
        # The stock 0.02 suits a width of 768, and would leave so narrow a model's attention flat.
        initializer_range=0.1,
    )
    ViltForMaskedLM(config).save_pretrained(folder)


def write_small_bert(folder: Path, words: Sequence[str], width: int = 64) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=write_tokenizer(folder, words),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=3,
        num_attention_heads=4,
        initializer_range=0.1,
    )
    BertForMaskedLM(config).save_pretrained(folder)


def write_small_clip(folder: Path, words: Sequence[str], width: int = 64) -> None:
    torch.manual_seed(0)
    text = {"vocab_size": write_tokenizer(folder, words), "hf_tokenizer_name": "local", "context_length": 16}
    config = {
        "embed_dim": width,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": width, "head_width": 16, "layers": 2},
        "text_cfg": text | {"width": width, "heads": 4, "layers": 2, "pool_type": "last"},
    }
    (folder / OPEN_CLIP.config).write_text(json.dumps({"model_cfg": config}))
    save_tensors(folder / OPEN_CLIP.weights[0], open_clip.CLIP(**config).state_dict())
