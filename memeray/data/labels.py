"""Users' labels, of any spelling, to harmless and harmful."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from memeray.errors import UserError

_UNLABELLED = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?", "unlabelled", "unlabeled"}
_YES, _NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
_HARMFUL = {"hate", "hateful", "hate speech", "harmful", "toxic", "offensive", "abusive", "bullying", "cyberbullying"}
_HARMLESS = {"harmless", "benign", "safe", "normal", "neutral", "clean", "ok", "allowed", "approved"}
_MOST_SHOWN = 10


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, str] = ("not harmful", "harmful")
    positive: frozenset[str] = frozenset()

    def number(self, label: str) -> int | None:
        return int(label in self.positive) if label else None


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


def read_labels(found: Collection[str], named: tuple[str, ...] | None, column: str, where: str) -> Labels:
    """`found` are the plain labels that occur, and `named` is `data.positive`."""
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
            raise UserError(
                f"The labels of {where} are {shown}. Say which are harmful, "
                "as in data.positive=LABEL or data.positive=[LABEL,LABEL]."
            )
    else:
        positive = set(map(plain_label, named))
        if absent := positive - set(found):
            raise UserError(f"data.positive names {min(absent)!r}, but the labels of {where} are {shown}.")
    if not positive or not all(re.search("[^\\W\\d]", label) and label not in _YES | _NO for label in positive):
        return Labels(positive=frozenset(positive))
    harmful, others = " or ".join(sorted(positive)), set(found) - positive
    return Labels((min(others) if len(others) == 1 else f"not {harmful}", harmful), frozenset(positive))


def _evidently_positive(found: set[str], column: str) -> set[str] | None:
    if found <= _YES | _NO:
        # Under `is_safe`, a yes means the opposite.
        is_inverted = re.search("|".join([*_HARMLESS, "accept", r"(\b|is)no[nt]?"]), plain_label(column))
        return None if is_inverted else found & _YES
    harmless = {label for label in found if label in _HARMLESS or re.sub("^no[nt][ -]?", "", label) in _HARMFUL}
    harmful = found & _HARMFUL
    # Of two kinds of harm, only one may be meant.
    return harmful if len(harmful) <= 1 and found == harmless | harmful else None
