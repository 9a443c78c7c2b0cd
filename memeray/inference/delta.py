"""BitFit's delta: the tuned biases and LayerNorms, tied to the backbone that they were tuned on."""

from pathlib import Path

from memeray.errors import UserError, check_format
from memeray.inference.saved import DELTA
from memeray.models.encoders import Encoder
from memeray.models.hub import find_pretrained, fingerprint_model
from memeray.store.location import Location

FORMAT = 1


def metadata(backbone: Path, encoder: Encoder) -> dict[str, str]:
    return {"memeray.format": str(FORMAT), "memeray.backbone": fingerprint_model(backbone, encoder.format)}


def find_backbone(model: Location, encoder: Encoder, name: str) -> Path:
    """The folder of `name`, if its files are the very ones that the model's delta was tuned on."""
    import safetensors

    if not (model / DELTA).is_file():
        raise UserError(f"{model} has no {DELTA}, which only a BitFit student has. Load it without a backbone.")
    try:
        with safetensors.safe_open((model / DELTA).local(), "np") as file:
            stored = file.metadata()
    except safetensors.SafetensorError:
        raise UserError(f"{model / DELTA} is cut short or damaged. Copy the model again.") from None
    check_format(int(stored["memeray.format"]), FORMAT, model / DELTA)
    folder = find_pretrained(name, encoder.format, "backbone").folder()
    if fingerprint_model(folder, encoder.format) != stored["memeray.backbone"]:
        raise UserError(
            f"{model / DELTA} was tuned on another backbone than {name}. The model's card names it; "
            "after DAPT, it is the `backbone` that `memeray dapt` prints."
        )
    return folder
