"""Users' labels, of any spelling, to classes."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import permutations

from memeray.config.settings import MAX_CLASSES, Data
from memeray.errors import UserError

_UNLABELLED = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?", "unlabelled", "unlabeled"}
_YES, _NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
_HARMFUL = {"hate", "hateful", "hate speech", "harmful", "toxic", "offensive", "abusive", "bullying", "cyberbullying"}
_HARMLESS = {"harmless", "benign", "safe", "normal", "neutral", "clean", "ok", "allowed", "approved"}
_MOST_SHOWN = 10
_FEWEST_IN_A_CLASS = 10


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, ...] = ("not harmful", "harmful")
    numbers: dict[str, int] = field(default_factory=dict)
    """By plain label. Any other label is of class 0."""

    def number(self, label: str) -> int | None:
        return self.numbers.get(label, 0) if label else None


def plain_label(text: str) -> str:
    """Empty where it stands for no label."""
    label = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?", label):
        # A column of whole numbers with a gap in it is often saved as decimals.
        return f"{float(label.replace(',', '.')):.15g}"
    is_spreadsheet_error = re.fullmatch(r"#[\w/]+[!?]", label)
    return "" if label in _UNLABELLED or is_spreadsheet_error else label


def is_a_no(labels: Collection[str]) -> bool:
    return not _NO.isdisjoint(map(plain_label, labels))


def read_labels(found: Mapping[str, int], settings: Data, column: str, where: str) -> Labels:
    """`found` counts the rows of each plain label."""
    named = settings.positive
    if settings.classes:
        return _one_class_each(settings.classes, found, where)
    if not found:
        return Labels()
    shown = ", ".join(map(repr, sorted(found)[:_MOST_SHOWN])) + ", …" * (len(found) > _MOST_SHOWN)
    if any(re.fullmatch(r"-?\d*[.,]\d+", label) for label in found):
        raise UserError(f"The labels of {where} are scores: {shown}. Turn them into classes.")
    if set(found) == {"-1", "0", "1"} and "-1" not in (named or ()):
        raise UserError(f"In {where}, the label -1 may mean unlabelled. Empty those cells, or give it a name.")
    if named is None:
        positive = _evidently_positive(set(found), column)
        if positive is None:
            if _are_evidently_classes(found):
                in_order = sorted(found, key=lambda label: (len(label) if label.isdigit() else 0, label))
                return _one_class_each(tuple(in_order), found, where)
            raise UserError(
                f"The labels of {where} are {shown}. Say which are harmful, as in data.positive=LABEL or "
                "data.positive=[LABEL,LABEL], or give each a class of its own with data.classes=[LABEL,LABEL,LABEL]."
            )
    else:
        positive = set(map(plain_label, named))
        if absent := positive - set(found):
            raise UserError(f"data.positive names {min(absent)!r}, but the labels of {where} are {shown}.")
    if not positive or not all(re.search("[^\\W\\d]", label) and label not in _YES | _NO for label in positive):
        return Labels(numbers=dict.fromkeys(positive, 1))
    harmful, others = " or ".join(sorted(positive)), set(found) - positive
    return Labels((min(others) if len(others) == 1 else f"not {harmful}", harmful), dict.fromkeys(positive, 1))


def _are_evidently_classes(found: Mapping[str, int]) -> bool:
    """And not two classes with a misspelling, a second spelling, or a mark for rows that nobody has judged."""
    if not (2 < len(found) <= MAX_CLASSES and min(found.values()) >= _FEWEST_IN_A_CLASS):
        return False
    words = [label for label in found if not label.isdigit()]
    is_yes_or_no = any(word in _YES | _NO or re.match(r"no[nt][ -]", word) for word in words)
    is_doubled = len(_HARMLESS.intersection(words)) > 1 or any(a.startswith(b) for a, b in permutations(words, 2))
    return len(words) in (0, len(found)) and not is_yes_or_no and not is_doubled


def _one_class_each(classes: tuple[str, ...], found: Collection[str], where: str) -> Labels:
    numbers = {plain_label(name): number for number, name in enumerate(classes)}
    if "" in numbers or len(numbers) < len(classes):
        raise UserError("data.classes names a label twice, or one that means unlabelled. Name each class once.")
    if unknown := set(found) - numbers.keys():
        raise UserError(f"{where} has the label {min(unknown)!r}, but the classes are {', '.join(map(repr, classes))}.")
    return Labels(classes, numbers)


def _evidently_positive(found: set[str], column: str) -> set[str] | None:
    if found <= _YES | _NO:
        # Under `is_safe`, a yes means the opposite.
        is_inverted = re.search("|".join([*_HARMLESS, "accept", r"(\b|is)no[nt]?"]), plain_label(column))
        return None if is_inverted else found & _YES
    harmless = {label for label in found if label in _HARMLESS or re.sub("^no[nt][ -]?", "", label) in _HARMFUL}
    harmful = found & _HARMFUL
    # Of two kinds of harm, only one may be meant.
    return harmful if len(harmful) <= 1 and found == harmless | harmful else None
