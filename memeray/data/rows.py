"""The one row schema that every dataset is read into."""

import hashlib
from dataclasses import dataclass, field

import pyarrow as pa

SCHEMA = pa.schema(
    [
        ("split", pa.string()),
        ("id", pa.string()),
        ("label", pa.int32()),
        ("fingerprint", pa.string()),
        ("caption", pa.string()),
        ("ocr", pa.string()),
        ("image", pa.binary()),
        ("columns", pa.map_(pa.string(), pa.string())),
    ],
    metadata={"memeray.format": "1"},
)

KEY = ["split", "id"]
"""Names a row. An id alone does not: Hateful Memes repeats ids between splits."""


@dataclass(frozen=True)
class Meme:
    """What a model sees."""

    image: bytes | None
    """The picture's file, as it was given. None for a post without one."""
    caption: str = ""
    ocr: str = ""

    @property
    def text(self) -> str:
        return " ".join(f"{self.caption} {self.ocr}".split())

    @property
    def fingerprint(self) -> str:
        """Equal for copies: the same picture file with the same words. Either alone makes another meme."""
        picture = hashlib.sha256(self.image or b"").digest()
        return hashlib.sha256(picture + self.text.casefold().encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Record:
    """A row as its annotation file gives it, before its own files are read."""

    split: str
    id: str
    origin: str
    """Where a person finds it, such as `train.jsonl, line 7`."""
    label: int | None = None
    caption: str = ""
    image_file: str = ""
    ocr: str = ""
    ocr_file: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """Its other fields, by which metrics can be sliced."""
    error: str | None = None


def memes_in(shard: pa.Table) -> list[Meme]:
    return [Meme(**row) for row in shard.select(["image", "caption", "ocr"]).to_pylist()]
