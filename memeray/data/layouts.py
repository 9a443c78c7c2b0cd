"""The released layouts of Hateful Memes, HarMeme and MMHS150K."""

import html
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ijson

from memeray.data.files import Files, inside
from memeray.data.ocr import OcrRule
from memeray.data.rows import SPLITS, Record, storable
from memeray.data.tables import Entry, json_lines, text_lines
from memeray.errors import RowError, UserError


@dataclass(frozen=True)
class Layout:
    name: str
    classes: tuple[str, ...]
    split_files: dict[str, str]
    """Each split's file. Of several validation or test splits, the first usable one takes the role."""
    read: Callable[[Files, dict[str, str]], Iterator[Record]]
    fits: Callable[[Entry], bool] | None = None
    """Of its first row, where the files' names alone could be any table's."""
    has: Callable[[Files, str], object] = lambda files, name: files.stamp(name)
    """Whether a split's file is there."""
    overlaid: OcrRule | None = None

    def is_in(self, files: Files) -> bool:
        if not (splits := self.splits_in(files)) or not self.fits:
            return bool(splits)
        _, first = next(json_lines(files, next(iter(splits.values()))), ("", None))
        return isinstance(first, dict) and self.fits(first)

    def splits_in(self, files: Files) -> dict[str, str]:
        return {split: name for split, name in self.split_files.items() if self.has(files, name)}


def text_field(entry: Entry, name: str) -> str:
    value = entry.get(name)
    if value is None:
        return ""
    if isinstance(value, dict | list | bool | bytes):
        raise RowError(f"`{name}` is not text")
    if isinstance(value, float):
        # pandas writes a gap as NaN, and the whole numbers around it as decimals.
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return storable(str(value))


def required_field(entry: Entry, name: str) -> str:
    if not (value := text_field(entry, name).strip()):
        raise RowError(f"`{name}` is missing")
    return value


def other_fields(entry: Entry, *known: str) -> dict[str, str]:
    return {
        storable(name): storable(value if isinstance(value, str) else json.dumps(value, default=str))
        for name, value in entry.items()
        if name not in known and value is not None and not isinstance(value, bytes)
    }


def _records(convert: Callable[[Entry], Entry]) -> Callable[[Files, dict[str, str]], Iterator[Record]]:
    def read(files: Files, splits: dict[str, str]) -> Iterator[Record]:
        for split, name in splits.items():
            for origin, entry in json_lines(files, name):
                row_id = ""
                try:
                    if isinstance(entry, RowError):
                        raise entry
                    row_id = required_field(entry, "id")
                    if "text" not in entry:
                        raise RowError("`text` is missing")
                    yield Record(split, row_id, origin, **convert(entry))
                except RowError as error:
                    yield Record(split, row_id, origin, error=str(error))

    return read


_HATEFUL_MEMES_LABELS = (None, "", 0, 1, "0", "1")


def _hateful_memes(entry: Entry) -> Entry:
    label = entry.get("label")
    if label not in _HATEFUL_MEMES_LABELS:
        raise RowError(f"the label {label!r} is neither 0 nor 1")
    return {
        "label": None if label in (None, "") else int(label),
        "caption": text_field(entry, "text"),
        "image_file": inside(required_field(entry, "img")),
        "columns": other_fields(entry, "id", "text", "label", "img"),
    }


_HARMEME_LABELS = {"not harmful": 0, "somewhat harmful": 1, "very harmful": 1}


def _harmeme(entry: Entry) -> Entry:
    labels = entry.get("labels")
    harm = labels[0] if labels and isinstance(labels, list) else labels
    label = _HARMEME_LABELS.get(str(harm).strip().lower())
    if label is None and harm not in (None, "", []):
        raise RowError(f"the label {harm!r} is none of {', '.join(map(repr, _HARMEME_LABELS))}")
    return {
        "label": label,
        "caption": text_field(entry, "text"),
        "image_file": inside(f"images/{required_field(entry, 'image')}"),
        "columns": other_fields(entry, "id", "text", "labels", "image"),
    }


_MMHS_ANNOTATIONS = "MMHS150K_GT.json"
_SHORT_LINK = re.compile(r"https?://t\.co/\w*")


def _mmhs_label(votes: object) -> int | None:
    if votes in (None, []):
        return None
    if not isinstance(votes, list) or any(vote not in range(6) for vote in votes):
        raise RowError(f"the votes {votes!r} are not a list of numbers from 0 to 5")
    # The authors' "two of three say not hate", for any number of votes.
    return int(2 * votes.count(0) <= len(votes))


def _mmhs_record(split: str, tweet_id: str, tweet: object) -> Record:
    origin = f"{_MMHS_ANNOTATIONS}, entry {tweet_id}"
    try:
        if not isinstance(tweet, dict):
            raise RowError("not a JSON object")
        return Record(
            split,
            tweet_id,
            origin,
            label=_mmhs_label(tweet.get("labels")),
            caption=html.unescape(_SHORT_LINK.sub("", text_field(tweet, "tweet_text"))).strip(),
            image_file=inside(f"img_resized/{tweet_id}.jpg"),
            ocr_file=inside(f"img_txt/{tweet_id}.json"),
        )
    except RowError as error:
        return Record(split, tweet_id, origin, error=str(error))


def _read_mmhs(files: Files, splits: dict[str, str]) -> Iterator[Record]:
    if not files.stamp(_MMHS_ANNOTATIONS):
        raise UserError(f"{files} has MMHS150K's splits but no {_MMHS_ANNOTATIONS}. Put it beside `splits`.")
    awaited: dict[str, list[tuple[str, str]]] = {}
    for split, name in splits.items():
        for number, line in enumerate(text_lines(files, name), start=1):
            if tweet_id := line.strip():
                awaited.setdefault(tweet_id, []).append((split, f"{name}, line {number}"))
    try:
        with files.open(_MMHS_ANNOTATIONS) as file:
            for tweet_id, tweet in ijson.kvitems(file, ""):
                for split, _ in awaited.pop(tweet_id, []):
                    yield _mmhs_record(split, tweet_id, tweet)
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{files}/{_MMHS_ANNOTATIONS} is not whole UTF-8 JSON ({cause}). Unpack it again.") from None
    for tweet_id, places in awaited.items():
        for split, origin in places:
            yield Record(split, tweet_id, origin, error=f"the id is not in {_MMHS_ANNOTATIONS}")


MEME_LAYOUTS = (
    Layout(
        "Hateful Memes",
        ("not hateful", "hateful"),
        {split: f"{split}.jsonl" for split in SPLITS},
        _records(_hateful_memes),
        lambda entry: entry.keys() - {"label"} == {"id", "img", "text"} and entry.get("label") in _HATEFUL_MEMES_LABELS,
        overlaid="without_any_text",
    ),
    Layout(
        "HarMeme",
        ("not harmful", "harmful"),
        {split: f"annotations/{split}.jsonl" for split in ("train", "val", "test")},
        _records(_harmeme),
        overlaid="without_any_text",
    ),
    Layout(
        "MMHS150K",
        ("not hate", "hate"),
        {split: f"splits/{split}_ids.txt" for split in ("train", "val", "test")},
        _read_mmhs,
        overlaid="without_ocr_text",
    ),
)
