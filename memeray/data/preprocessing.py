"""Memes to model inputs. Training and prediction both come through here."""

import html
import json
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ftfy
import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from memeray.data.pictures import decode_picture
from memeray.data.rows import Meme
from memeray.errors import UserError

Example = dict[str, np.ndarray]
"""One row's model inputs, unpadded."""

Preprocessor = Callable[[Meme], Example]

VILT_SHORT_SIDE = 256

_VILT_TOKENS = 40
# Far past any model's token limit, and keeps a megabyte of text from costing seconds.
_MAX_CHARACTERS = 10_000
_MAX_ASPECT = 50


def read_config(folder: Path, name: str) -> dict[str, Any]:
    return json.loads((folder / name).read_bytes())


def load_tokenizer(folder: Path, max_tokens: int) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # A caption that spells out [SEP] or [MASK] is text, not a control token.
    tokenizer.encode_special_tokens = True
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return tokenizer


def token_id(tokenizer: Tokenizer, token: str) -> int:
    if (found := tokenizer.token_to_id(token)) is None:
        raise UserError(f"The backbone's tokenizer.json has no {token} token. Use the one that the model came with.")
    return found


def vilt_size(width: int, height: int, short_side: int, patch: int) -> tuple[int, int]:
    """The size that ViLT's processor resizes to, except that no side falls below one patch."""
    long_limit = int(1333 / 800 * short_side)
    scale = short_side / min(width, height)
    sides = [short_side, scale * height] if width <= height else [scale * width, short_side]
    if max(sides) > long_limit:
        sides = [long_limit / max(sides) * side for side in sides]
    new_width, new_height = (max(patch, int(side + 0.5) // patch * patch) for side in sides)
    return new_width, new_height


class ViltPreprocessor:
    """Gives `tokens` [length], `maskable` [length] and `pixels` [height, width, 3] in 8 bits."""

    def __init__(self, folder: Path, short_side: int | None) -> None:
        config = read_config(folder, "config.json")
        self.short_side = short_side or VILT_SHORT_SIDE
        self.patch = config["patch_size"]
        self.tokenizer = load_tokenizer(folder, min(_VILT_TOKENS, config["max_position_embeddings"]))
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_ids = [number for number, token in added.items() if token.special]
        self.mask_id = token_id(self.tokenizer, "[MASK]")

    def __call__(self, meme: Meme) -> Example:
        picture = decode_picture(meme.image)
        size = vilt_size(*picture.size, self.short_side, self.patch)
        tokens = np.array(self.tokenizer.encode(meme.text[:_MAX_CHARACTERS]).ids, dtype=np.int32)
        return {
            "tokens": tokens,
            "maskable": ~np.isin(tokens, self.special_ids),
            "pixels": np.array(picture.resize(size, Image.Resampling.BICUBIC)),
        }


_NO_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))
_CLIP_CLEANERS: dict[str, Callable[[str], str]] = {
    "whitespace": str,
    "lower": str.lower,
    "canonicalize": lambda text: text.translate(_NO_PUNCTUATION).lower(),
}


class ClipPreprocessor:
    """Gives `tokens` [context] and `pixels` [side, side, 3] in 8 bits, as open_clip's own transforms would."""

    def __init__(self, folder: Path, side: int | None = None) -> None:
        config = read_config(folder, "open_clip_config.json")
        text, picture = config["model_cfg"]["text_cfg"], config.get("preprocess_cfg", {})
        self.side = side or config["model_cfg"]["vision_cfg"].get("image_size", 224)
        self.resize_mode = picture.get("resize_mode", "shortest")
        self.resampling = Image.Resampling[picture.get("interpolation", "bicubic").upper()]
        has_own_tokenizer = bool(text.get("hf_tokenizer_name"))
        cleaner = text.get("tokenizer_kwargs", {}).get("clean", "whitespace" if has_own_tokenizer else "lower")
        if (
            cleaner not in _CLIP_CLEANERS
            or self.resize_mode not in ("shortest", "squash")
            or not isinstance(self.side, int)
            or text.keys() & {"tokenizer_mode", "tokenizer_type", "hf_model_name"}
            or text.get("tokenizer_kwargs", {}).keys() - {"clean"}
        ):
            raise UserError(f"{folder} prepares its inputs in a way that memeray lacks. Use a CLIP or SigLIP model.")
        self.clean = _CLIP_CLEANERS[cleaner]
        context = text.get("context_length", 77)
        self.tokenizer = load_tokenizer(folder, context)
        self.tokenizer.enable_padding(length=context, pad_id=self._pad_id(folder) if has_own_tokenizer else 0)

    def __call__(self, meme: Meme) -> Example:
        text = html.unescape(html.unescape(ftfy.fix_text(meme.text[:_MAX_CHARACTERS])))
        tokens = self.tokenizer.encode(" ".join(self.clean(text).split())).ids
        return {
            "tokens": np.array(tokens, dtype=np.int32),
            "pixels": np.array(self._resize(decode_picture(meme.image))),
        }

    def _pad_id(self, folder: Path) -> int:
        token = read_config(folder, "tokenizer_config.json")["pad_token"]
        return token_id(self.tokenizer, token["content"] if isinstance(token, dict) else token)

    def _resize(self, picture: Image.Image) -> Image.Image:
        square = (self.side, self.side)
        if self.resize_mode == "squash":
            return picture.resize(square, self.resampling)
        # Uncut, a thin strip would grow to gigabytes of which the crop keeps one square.
        picture = _centre(picture, *(min(length, _MAX_ASPECT * min(picture.size)) for length in picture.size))
        width, height = (int(self.side * length / min(picture.size)) for length in picture.size)
        return _centre(picture.resize((width, height), self.resampling), *square)


def _centre(picture: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
    return picture.crop((left, top, left + width, top + height))


class TextPreprocessor:
    """Gives `tokens` [length]."""

    def __init__(self, folder: Path, max_tokens: int = 128) -> None:
        self.tokenizer = load_tokenizer(folder, max_tokens)

    def __call__(self, meme: Meme) -> Example:
        return {"tokens": np.array(self.tokenizer.encode(meme.text[:_MAX_CHARACTERS]).ids, dtype=np.int32)}
