"""Memes to model inputs. Training and prediction both come through here."""

import html
import json
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import ftfy
import numpy as np
from PIL import Image
from tokenizers import Encoding, Tokenizer

from memeray.data.pictures import decode_picture
from memeray.data.rows import Meme
from memeray.errors import UserError

Example = dict[str, np.ndarray]
"""One row's model inputs, unpadded."""

_VILT_TOKENS = 40
# Far past any model's token limit, and keeps a megabyte of text from costing seconds.
_CHARACTERS_READ = 10_000
_MAX_ASPECT = 50


class Preprocessor(Protocol):
    max_tokens: int

    def __call__(self, meme: Meme) -> Example: ...

    def cuts(self, meme: Meme) -> bool:
        """Whether its text is longer than `max_tokens`."""


def read_config(folder: Path, name: str) -> dict[str, Any]:
    return json.loads((folder / name).read_bytes())


def load_tokenizer(folder: Path, max_tokens: int | None = None) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # A caption that spells out [SEP] or [MASK] is text, not a control token.
    tokenizer.encode_special_tokens = True
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if max_tokens:
        tokenizer.enable_truncation(max_tokens)
    return tokenizer


def token_id(tokenizer: Tokenizer, token: str) -> int:
    if (found := tokenizer.token_to_id(token)) is None:
        raise UserError(f"The backbone's tokenizer.json has no {token} token. Use the one that the model came with.")
    return found


def mask_id(folder: Path) -> int:
    specials = _specials(load_tokenizer(folder))
    if not (found := [number for number, token in specials.items() if token in ("[MASK]", "<mask>")]):
        raise UserError("The backbone's tokenizer.json has no mask token, which DAPT needs. dapt.epochs=0 skips it.")
    return found[0]


def _specials(tokenizer: Tokenizer) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def _words(ids: list[int], special_ids: list[int]) -> Example:
    tokens = np.array(ids, dtype=np.int32)
    return {"tokens": tokens, "maskable": ~np.isin(tokens, special_ids)}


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

    def __init__(self, folder: Path, short_side: int) -> None:
        config = read_config(folder, "config.json")
        self.short_side = short_side
        self.patch = config["patch_size"]
        self.max_tokens = min(_VILT_TOKENS, config["max_position_embeddings"])
        self.tokenizer = load_tokenizer(folder, self.max_tokens)
        self.special_ids = list(_specials(self.tokenizer))

    def __call__(self, meme: Meme) -> Example:
        picture = decode_picture(meme.image)
        size = vilt_size(*picture.size, self.short_side, self.patch)
        pixels = np.array(picture.resize(size, Image.Resampling.BICUBIC))
        return _words(self._encode(meme).ids, self.special_ids) | {"pixels": pixels}

    def cuts(self, meme: Meme) -> bool:
        return bool(self._encode(meme).overflowing)

    def _encode(self, meme: Meme) -> Encoding:
        return self.tokenizer.encode(meme.text[:_CHARACTERS_READ])


_NO_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))
_CLIP_CLEANERS: dict[str, Callable[[str], str]] = {
    "whitespace": str,
    "lower": str.lower,
    "canonicalize": lambda text: text.translate(_NO_PUNCTUATION).lower(),
}


class ClipPreprocessor:
    """Gives `tokens` [context] and `pixels` [side, side, 3] in 8 bits, as open_clip's own transforms would."""

    def __init__(self, folder: Path, side: int | None = None, max_tokens: int | None = None) -> None:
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
        own_length = text.get("context_length", 77)
        self.max_tokens = context = min(max_tokens or own_length, own_length)
        self.tokenizer = load_tokenizer(folder, context)
        self.pad_id = self._pad_id(folder) if has_own_tokenizer else 0
        self.tokenizer.enable_padding(length=context, pad_id=self.pad_id)

    def __call__(self, meme: Meme) -> Example:
        return {
            "tokens": np.array(self._encode(meme).ids, dtype=np.int32),
            "pixels": np.array(self._resize(decode_picture(meme.image))),
        }

    def cuts(self, meme: Meme) -> bool:
        return bool(self._encode(meme).overflowing)

    def _encode(self, meme: Meme) -> Encoding:
        text = html.unescape(html.unescape(ftfy.fix_text(meme.text[:_CHARACTERS_READ])))
        return self.tokenizer.encode(" ".join(self.clean(text).split()))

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
    """Gives `tokens` [length] and `maskable` [length]. A long text loses its middle, as people conclude at the end."""

    def __init__(self, folder: Path, max_tokens: int) -> None:
        # RoBERTa and its like keep their first two positions for padding.
        positions = read_config(folder, "config.json").get("max_position_embeddings", 2**20) - 2
        self.max_tokens = min(max_tokens, positions)
        self.tokenizer = load_tokenizer(folder)
        self.special_ids = list(_specials(self.tokenizer))

    def __call__(self, meme: Meme) -> Example:
        ids, first = self._encode(meme), 3 * self.max_tokens // 8
        return _words(ids[:first] + ids[first:][first - self.max_tokens :], self.special_ids)

    def cuts(self, meme: Meme) -> bool:
        return len(self._encode(meme)) > self.max_tokens

    def _encode(self, meme: Meme) -> list[int]:
        text, most = meme.text, max(_CHARACTERS_READ, 10 * self.max_tokens)
        # A tokenizer that adds no token of its own would leave an empty text with nothing to average.
        return self.tokenizer.encode(text[:most] + text[most:][-most:]).ids or [0]
