"""The released layouts of IMDB and TREC."""

import re
from collections.abc import Iterator

from memeray.data.files import Files, subfolder
from memeray.data.layouts import Layout
from memeray.data.rows import Record

_IMDB_LABELS = {"neg": 0, "pos": 1, "unsup": None}
_TREC_CLASSES = ("ABBR", "DESC", "ENTY", "HUM", "LOC", "NUM")


def _reviews(files: Files, folder: str) -> list[str]:
    own = subfolder(files, folder)
    return sorted(name for name in own.names(recursive=False) if re.fullmatch(r"\d+_\d+\.txt", name)) if own else []


def _read_imdb(files: Files, splits: dict[str, str]) -> Iterator[Record]:
    for split in splits:
        for kind, label in _IMDB_LABELS.items():
            for name in _reviews(files, f"{split}/{kind}"):
                file = f"{split}/{kind}/{name}"
                yield Record(split, f"{kind}/{name.removesuffix('.txt')}", file, label, caption_file=file)


def _read_trec(files: Files, splits: dict[str, str]) -> Iterator[Record]:
    for split, name in splits.items():
        with files.open(name) as file:
            for number, line in enumerate(file, start=1):
                key = split, str(number), f"{name}, line {number}"
                parts = re.fullmatch(r"(\w+):(\S+)\s+(.+)", line.decode("latin-1").strip())
                if parts and parts[1] in _TREC_CLASSES:
                    yield Record(*key, _TREC_CLASSES.index(parts[1]), parts[3], columns={"fine": parts[2]})
                elif line.strip():
                    yield Record(*key, error="it is not a class such as `NUM:date`, then a question")


TEXT_LAYOUTS = (
    Layout(
        "IMDB",
        ("negative", "positive"),
        {"train": "train", "test": "test"},
        _read_imdb,
        has=lambda files, split: bool(_reviews(files, f"{split}/pos")),
    ),
    Layout("TREC", _TREC_CLASSES, {"train": "train_5500.label", "test": "TREC_10.label"}, _read_trec),
)
