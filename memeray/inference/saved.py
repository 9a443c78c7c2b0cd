"""A saved student: a folder that needs no other model, no store and no network."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from memeray.errors import UserError, check_format
from memeray.inference.calibration import Calibration
from memeray.models.encoders import Encoder
from memeray.models.hub import fingerprint_files
from memeray.store.location import Location

FORMAT = 1

IN_ARTIFACT = "model"
"""The folder's name within a student artifact, and within a registered model's artifacts."""

DESCRIPTION = "memeray.json"
BACKBONE = "backbone"
"""In its own library's layout, with its tokenizer."""
HEAD = "head.safetensors"
SEEN = "seen.parquet"
"""`fingerprint` and `role` of the rows that the model was trained, selected or calibrated on."""
PRETRAINING = "dapt"
"""The role there of the DAPT corpus."""
CARD = "card.json"
"""Where the model came from. `README.md` says the same for people."""


@dataclass(frozen=True)
class Description:
    encoder: Encoder
    head: dict[str, Any]
    classes: tuple[str, ...]
    calibration: Calibration

    def write(self, folder: Location) -> None:
        (folder / DESCRIPTION).write_json({"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, folder: Location) -> "Description":
        if not (folder / DESCRIPTION).is_file():
            raise UserError(f"{folder} is not a memeray model: it has no {DESCRIPTION}. Pass what `student` printed.")
        try:
            stored = (folder / DESCRIPTION).read_json()
        except ValueError:
            raise UserError(f"{folder / DESCRIPTION} is damaged. Copy the model again.") from None
        check_format(stored["format"], FORMAT, folder)
        calibration = Calibration(**stored["calibration"])
        return cls(Encoder(**stored["encoder"]), stored["head"], tuple(stored["classes"]), calibration)


@dataclass(frozen=True)
class SavedModel:
    folder: Location

    @cached_property
    def description(self) -> Description:
        return Description.read(self.folder)

    @cached_property
    def fingerprint(self) -> str:
        """Of what decides its scores, wherever the folder is."""
        folder = self.folder.local()
        weights = sorted((folder / BACKBONE).iterdir())
        return fingerprint_files([*weights, *(folder / name for name in (DESCRIPTION, HEAD, SEEN))])

    def card(self) -> dict[str, Any]:
        return (self.folder / CARD).read_json()

    def seen(self) -> pd.DataFrame:
        return (self.folder / SEEN).read_table().to_pandas()

    @classmethod
    def open(cls, folder: Location) -> "SavedModel":
        Description.read(folder)
        for name in (f"{BACKBONE}/tokenizer.json", HEAD, SEEN, CARD):
            if not (folder / name).is_file():
                raise UserError(f"The model in {folder} has no {name}. Copy the whole folder.")
        return cls(folder)
