"""Pretrained models, named by hub name or folder and pinned to one revision."""

import hashlib
import json
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from memeray.errors import UserError
from memeray.store.artifacts import digest
from memeray.store.location import Location

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DESCRIPTIONS = ("*config.json", "tokenizer.json", "special_tokens_map.json", "vocab.*", "merges.txt")


@dataclass(frozen=True)
class Format:
    """The files by which a library's models are known."""

    name: str
    config: str
    tokenizer: tuple[str, ...]
    weights: tuple[str, str]
    """The safetensors file, then the older one that is read only in its absence."""

    def weights_in(self, folder: Path) -> Path | None:
        return next((folder / name for name in self.weights if (folder / name).is_file()), None)


TRANSFORMERS = Format("Transformers", "config.json", ("tokenizer.json",), ("model.safetensors", "pytorch_model.bin"))
OPEN_CLIP = Format(
    "open_clip",
    "open_clip_config.json",
    ("tokenizer.json", "tokenizer_config.json"),
    ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
)


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A hub name, or a folder's absolute path or address."""
    format: Format
    revision: str
    """The hub's commit, or a fingerprint of the folder's content."""

    def folder(self, needs_weights: bool = True) -> Path:
        """On the calling machine, which downloads it if it has not yet."""
        if _HUB_NAME.fullmatch(self.name):
            return _download(self.name, self.format, self.revision, needs_weights)
        return Location(self.name).local()


def find_pretrained(name: str, format: Format, setting: str, needs_weights: bool = True) -> Pretrained:
    location = Location.parse(name)
    on_hub = not location.is_folder() and _HUB_NAME.fullmatch(name)
    if on_hub:
        try:
            folder = _download(name, format, None, needs_weights)
        except Exception as error:  # The hub's client lets its HTTP library's own errors through.
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Cannot download {name} from the Hugging Face hub ({cause}). Copy its files to this machine, "
                f"for example with `hf download {name} --local-dir FOLDER`, and pass {setting}=FOLDER."
            ) from None
    elif location.is_folder():
        folder = location.local()
    else:
        raise UserError(f"{setting}={name} is neither a folder nor a name on the Hugging Face hub.")

    weights = [format.weights_in(folder) or folder / format.weights[0]] * needs_weights
    for file in (*(folder / name for name in (format.config, *format.tokenizer)), *weights):
        if not file.is_file():
            raise UserError(f"{setting}={name} has no {file.name}. It must be a whole {format.name} model.")
        require_whole(file)
    if on_hub:
        return Pretrained(name, format, folder.name)
    return Pretrained(str(location), format, fingerprint_model(folder, format) if needs_weights else "")


def require_whole(file: Path) -> None:
    if not _is_whole(file):
        raise UserError(f"{file} is cut short, damaged or only a Git LFS pointer. Download it again.")


def _is_whole(file: Path) -> bool:
    if file.suffix == ".bin":
        return zipfile.is_zipfile(file)
    if file.suffix == ".json":
        with suppress(ValueError):
            return isinstance(json.loads(file.read_bytes()), dict)
        return False
    # Here, since an exported model runs without it.
    import safetensors

    with suppress(safetensors.SafetensorError), safetensors.safe_open(file, "np"):
        return True
    return False


def descriptions(folder: Path) -> list[Path]:
    """A model's files apart from its weights."""
    return sorted(file for pattern in _DESCRIPTIONS for file in folder.glob(pattern))


def fingerprint_model(folder: Path, format: Format) -> str:
    return fingerprint_files([*descriptions(folder), *filter(None, [format.weights_in(folder)])])


def fingerprint_files(files: list[Path]) -> str:
    hashes = []
    for file in files:
        with file.open("rb") as content:
            hashes.append(hashlib.file_digest(content, "sha256").hexdigest())
    return digest(hashes)


def _download(name: str, format: Format, revision: str | None, needs_weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    if not needs_weights:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(_DESCRIPTIONS)))
    for weights in format.weights:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[*_DESCRIPTIONS, weights]))
        if format.weights_in(folder):
            break
    return folder
