"""The model card, as facts and for people."""

from typing import Any

from memeray.config.loading import as_override
from memeray.config.settings import flatten
from memeray.inference.saved import CARD
from memeray.reports.render import render
from memeray.store.location import Location


def write_card(model: Location, card: dict[str, Any]) -> None:
    unused = (
        ["name"] + ["dapt"] * (not card["settings"]["dapt"]["epochs"]) + ["teacher", "distill"] * (not card["teacher"])
    )
    settings = flatten({name: value for name, value in card["settings"].items() if name not in unused})
    given = {key: as_override(own) for key, own in settings.items() if own is not None}
    (model / CARD).write_json(card)
    (model / "README.md").write_bytes(render("model_card.md", card=card, settings=given).encode())
