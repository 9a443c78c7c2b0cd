"""An explanation's page."""

import numpy as np

from memeray.inference.explain import GRID, Explanation
from memeray.reports.render import picture_uri, render

_SHOWN_SIDE = 640
_STRONGEST = 8
# In log odds. Where nothing moved the score this far, no part is drawn at full strength.
_NOTICEABLE = 0.5
_ROWS, _COLUMNS = ("top", "upper", "middle", "lower", "bottom"), ("far left", "left", "centre", "right", "far right")


def explanation_page(found: Explanation, name: str) -> str:
    phrases, picture = found.parts.phrases, found.parts.picture
    names = [*phrases, *(f"{row}, {column}" for row in _ROWS for column in _COLUMNS if picture)]
    strengths = np.abs(found.effects) / np.abs(found.effects).max(initial=_NOTICEABLE)
    parts = [
        {"name": name, "is_word": number < len(phrases), "effect": effect, "strength": strength}
        for number, (name, effect, strength) in enumerate(zip(names, found.effects, strengths, strict=True))
    ]
    return render(
        "explanation.html",
        found=found,
        name=name,
        parts=parts,
        strongest=sorted(parts, key=lambda part: -part["strength"])[:_STRONGEST],
        picture=picture and picture_uri(picture, _SHOWN_SIDE),
        grid=GRID,
    )
