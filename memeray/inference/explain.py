"""What moved a score, found by scoring the meme again without each word and each region."""

import io
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from memeray.data.pictures import decode_picture
from memeray.data.rows import Meme
from memeray.errors import RowError
from memeray.inference.detector import Detector, Prediction
from memeray.progress import Report, Update, ignore

GRID = 5
_MOST_PHRASES = 60
_LONGEST_SIDE = 1024
_GREY = (128, 128, 128)


@dataclass(frozen=True)
class Parts:
    """A meme cut into phrases, which are single words unless it has very many, and then regions, row by row."""

    phrases: list[str]
    picture: Image.Image | None
    unread: frozenset[int] = frozenset()
    """Phrases past the model's token limit. They are left out, or one would slide in for each that is removed."""

    @classmethod
    def of(cls, meme: Meme) -> "Parts":
        words, picture = meme.text.split(), None if meme.image is None else decode_picture(meme.image)
        size = max(1, -(-len(words) // _MOST_PHRASES))
        if picture:
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        return cls([" ".join(words[start : start + size]) for start in range(0, len(words), size)], picture)

    @property
    def count(self) -> int:
        return len(self.phrases) + GRID**2 * bool(self.picture)

    def without(self, removed: Collection[int]) -> Meme:
        """A removed phrase is left out, and a removed region is painted grey."""
        text = " ".join(own for number, own in enumerate(self.phrases) if number not in {*removed, *self.unread})
        if self.picture is None:
            return Meme(None, text)
        picture, file = self.picture.copy(), io.BytesIO()
        for row, column in (divmod(own - len(self.phrases), GRID) for own in removed if own >= len(self.phrases)):
            left, right = (picture.width * edge // GRID for edge in (column, column + 1))
            top, bottom = (picture.height * edge // GRID for edge in (row, row + 1))
            picture.paste(_GREY, (left, top, right, bottom))
        picture.save(file, "BMP")
        return Meme(file.getvalue(), text)


@dataclass(frozen=True)
class Explanation:
    """An effect is how far a part raises the calibrated log odds of `subject`."""

    prediction: Prediction
    subject: str
    """The harmful class or, of more than two, the chosen one."""
    parts: Parts
    effects: np.ndarray
    modalities: dict[str, float]
    """The effects of the whole text and of the whole picture."""


def _unread(detector: Detector, parts: Parts) -> frozenset[int]:
    whole = detector.preprocess(parts.without(()))["tokens"]

    def changes_nothing(removed: Collection[int]) -> bool:
        return np.array_equal(detector.preprocess(parts.without(removed))["tokens"], whole)

    unread = frozenset(number for number in range(parts.count) if changes_nothing([number]))
    # Of one word said many times, each could go, but not all.
    return unread if changes_nothing(unread) else frozenset()


def explain(detector: Detector, meme: Meme, report: Report = ignore) -> Explanation:
    meme = detector.complete(meme)
    (prediction,), description = detector.predict([meme]), detector.description
    if prediction.label is None:
        raise RowError(prediction.error)
    subject = 1 if len(description.classes) == 2 else description.classes.index(prediction.label)
    parts = Parts.of(meme)
    if detector.preprocess.cuts(meme):
        parts = replace(parts, unread=_unread(detector, replace(parts, picture=None)))
    words, regions = range(len(parts.phrases)), range(len(parts.phrases), parts.count)
    removals: list[Collection[int]] = [(), words, regions, *([own] for own in range(parts.count))]
    odds: list[float] = []
    for start in range(0, len(removals), detector.batch_size):
        memes = map(parts.without, removals[start : start + detector.batch_size])
        logits = detector.logits(list(map(detector.preprocess, memes)))
        odds += description.calibration.log_odds(logits, subject).tolist()
        report(Update(len(odds), len(removals)))
    whole, picture_alone, words_alone, *each = odds
    modalities = {"text": whole - picture_alone, "picture": whole - words_alone}
    return Explanation(prediction, description.classes[subject], parts, whole - np.array(each), modalities)
