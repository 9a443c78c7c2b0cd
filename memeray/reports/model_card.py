"""The model card, for people."""

from typing import Any

from memeray.config.settings import flatten
from memeray.reports.render import render


def model_card(card: dict[str, Any]) -> str:
    unused = (
        ["name"] + ["dapt"] * (not card["settings"]["dapt"]["epochs"]) + ["teacher", "distill"] * (not card["teacher"])
    )
    settings = flatten({name: value for name, value in card["settings"].items() if name not in unused})
    return render("model_card.md", card=card, settings={key: own for key, own in settings.items() if own is not None})
