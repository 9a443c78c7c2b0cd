"""Which of a table's columns hold the text, the picture, the label, the id and the split."""

import re
from collections.abc import Sequence

from memeray.config.settings import Data
from memeray.data.pictures import is_picture_name
from memeray.data.tables import Entry
from memeray.errors import UserError

_USUAL = {
    "text": ("text", "caption", "tweet", "tweet_text", "comment", "comment_text", "content", "message", "sentence"),
    "image": ("image", "img", "picture", "image_path", "img_path", "image_file", "image_name", "file", "filename"),
    "ocr": ("ocr", "ocr_text", "img_text", "image_text"),
    "label": ("label", "labels", "class", "target", "gold_label", "label_gold"),
    "id": ("id", "post_id", "tweet_id", "comment_id", "meme_id"),
    "split": ("split", "subset"),
}
ABSENT = "none"
_WORDS_IN_PROSE = 3


def plain_name(column: str) -> str:
    return re.sub(r"[\W_]", "", column.casefold())


def header_score(settings: Data, cells: list[str]) -> int:
    names = set(map(plain_name, cells))
    parts = {part for part in _USUAL if names & _names_for(part, settings)}
    return len(parts) if parts & {"text", "image"} else 0


def choose_columns(
    names: Sequence[str], sample: Sequence[Entry], settings: Data, parts: Sequence[str], where: str
) -> dict[str, str]:
    """The column for each of `parts` that the table has."""
    chosen, named = {}, {plain_name(own) for part in _USUAL if (own := _named(part, settings))}
    for part in (part for part in parts if _named(part, settings) != ABSENT):
        wanted = _names_for(part, settings) - (set() if _named(part, settings) else named)
        found = [name for name in names if plain_name(name) in wanted]
        if part == "id":
            found = [name for name in found if plain_name(name) == "id"] or found
        if len(found) > 1:
            raise UserError(f"{where} has both {found[0]!r} and {found[1]!r}. Choose with data.{part}_column.")
        if found:
            chosen[part] = found[0]
        elif own := _named(part, settings):
            raise UserError(f"data.{part}_column is {own!r}, but the columns of {where} are: {', '.join(names)}.")
    if not chosen.keys() & {"text", "image"}:
        raise UserError(
            f"{where} has no column of text or of pictures among: {', '.join(names)}. "
            "Name them with data.text_column and data.image_column."
        )
    for name in (name for name in names if name not in chosen.values()):
        values = [value for entry in sample if (value := entry.get(name)) and isinstance(value, str)]
        if (kind := _looks_like(values)) and kind not in chosen and not _named(kind, settings):
            # Left out in silence, it would have memes judged by half of what they show.
            raise UserError(
                f"In {where}, {name!r} looks like the {kind} column. "
                f"Confirm that with data.{kind}_column, or set it to {ABSENT}."
            )
    return chosen


def _named(part: str, settings: Data) -> str | None:
    return getattr(settings, f"{part}_column")


def _names_for(part: str, settings: Data) -> set[str]:
    return set(map(plain_name, [own] if (own := _named(part, settings)) else _USUAL[part])) - {ABSENT}


def _looks_like(values: list[str]) -> str | None:
    if 2 * sum(map(is_picture_name, values)) > len(values):
        return "image"
    # Some scripts put no spaces between words.
    prose = {value for value in values if len(value.split()) >= _WORDS_IN_PROSE or not value.isascii()}
    return "text" if 2 * len(prose) > len(values) else None
