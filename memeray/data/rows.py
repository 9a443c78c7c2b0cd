"""The one row schema that every dataset is read into."""

import hashlib
from dataclasses import dataclass, field

import pyarrow as pa

from memeray.errors import RowError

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

VALIDATION_SPLITS = ("val", "valid", "validation", "dev", "dev_seen", "dev_unseen")
TEST_SPLITS = ("test", "test_seen", "test_unseen")
SPLITS = ("train", *VALIDATION_SPLITS, *TEST_SPLITS)

MAX_FILE_BYTES = 64 * 2**20
MAX_CHARACTERS = 1_000_000


def storable(text: str) -> str:
    """A post cut in the middle of an emoji leaves half a surrogate pair, which UTF-8 cannot store."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class Meme:
    """What a model sees."""

    image: bytes | None = None
    """The picture's file, as it was given. None for a post without one."""
    caption: str = ""
    ocr: str = ""

    def checked(self) -> "Meme":
        """For one that no reader has passed."""
        if not isinstance(self.image, bytes | bytearray | None):
            raise RowError("the picture must be given as its file's bytes")
        if not (isinstance(self.caption, str) and isinstance(self.ocr, str)):
            raise RowError("the text is not a string")
        if len(self.image or b"") > MAX_FILE_BYTES:
            raise RowError(f"the picture is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
        if len(self.caption) + len(self.ocr) > MAX_CHARACTERS:
            raise RowError(f"the text is longer than the limit of {MAX_CHARACTERS:,} characters")
        if self.image is None and not self.text:
            raise RowError("it has neither text nor a picture")
        return Meme(self.image, storable(self.caption), storable(self.ocr))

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
    caption_file: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """Its other fields, by which metrics can be sliced."""
    error: str | None = None


def memes_in(shard: pa.Table) -> list[Meme]:
    return [Meme(**row) for row in shard.select(["image", "caption", "ocr"]).to_pylist()]
