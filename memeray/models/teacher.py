"""The offline teacher: small members on frozen embeddings, whose logits are combined."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from memeray.data.preprocessing import Example
from memeray.data.randomness import hash_text
from memeray.errors import check_format
from memeray.models.backbone import stack
from memeray.models.heads import Head, HeadShape, unit_scale
from memeray.models.neighbours import Bank, vote
from memeray.store.location import Location

FORMAT = 1
NO_FOLD = -1

_COMMON_WIDTH = 512
_HIDDEN_WIDTH = 256
_DROPOUT = 0.5


def assign_folds(fingerprints: Sequence[str], is_training: np.ndarray, folds: int) -> np.ndarray:
    """By content, so that copies share a fold. Rows that every member or none is fitted on get NO_FOLD."""
    drawn = (hash_text(fingerprints) % np.uint64(folds)).astype(np.int64)
    return np.where(is_training & (folds > 1), drawn, NO_FOLD)


@dataclass(frozen=True)
class TeacherShape:
    members: Sequence[str]
    folds: int
    neighbours: int
    classes: int
    widths: dict[str, int]
    """Of the embeddings: `image`, `text`, and `sentence` where there is a text encoder."""


class AlignmentHead(nn.Module):
    """Hate-CLIPper's: both embeddings mapped to one width, normalised and multiplied element by element."""

    def __init__(self, shape: TeacherShape) -> None:
        super().__init__()
        self.maps = nn.ModuleDict({name: nn.Linear(shape.widths[name], _COMMON_WIDTH) for name in ("image", "text")})
        self.head = Head(_COMMON_WIDTH, HeadShape("mlp", shape.classes, _HIDDEN_WIDTH, _DROPOUT))

    def forward(self, examples: Sequence[Example], seeds: np.ndarray | None = None) -> Tensor:
        image, text = (unit_scale(map(_embeddings(self, examples, name))) for name, map in self.maps.items())
        return self.head(image * text, seeds)


class TextClassifier(nn.Module):
    def __init__(self, shape: TeacherShape) -> None:
        super().__init__()
        self.reads = "sentence" if "sentence" in shape.widths else "text"
        self.head = Head(shape.widths[self.reads], HeadShape("mlp", shape.classes, _HIDDEN_WIDTH, _DROPOUT))

    def forward(self, examples: Sequence[Example], seeds: np.ndarray | None = None) -> Tensor:
        return self.head(_embeddings(self, examples, self.reads), seeds)


def _embeddings(model: nn.Module, examples: Sequence[Example], name: str) -> Tensor:
    return unit_scale(stack(examples, name, next(model.parameters()).device))


def embedding_pairs(examples: Sequence[Example]) -> np.ndarray:
    return np.array([(example["image"], example["text"]) for example in examples])


class Teacher(nn.Module):
    """`heads[member][fold]` is fitted on the training rows outside that fold."""

    weights: Tensor

    def __init__(self, shape: TeacherShape, bank: Bank | None) -> None:
        super().__init__()
        self.shape, self.bank = shape, bank
        kinds = {"alignment": AlignmentHead, "text": TextClassifier}
        self.heads = {name: [kinds[name](shape) for _ in range(shape.folds)] for name in shape.members if name in kinds}
        for name, heads in self.heads.items():
            self.add_module(name, nn.ModuleList(heads))
        self.register_buffer("weights", torch.full([len(shape.members)], 1 / len(shape.members)))

    @torch.inference_mode()
    def member_logits(self, examples: Sequence[Example], folds: np.ndarray) -> np.ndarray:
        """[batch, members, classes]. A row with a fold is scored by that fold's heads, any other by their mean."""
        own = folds[None] == np.arange(self.shape.folds)[:, None]
        shares = self.weights.new_tensor(np.where(folds == NO_FOLD, 1 / self.shape.folds, own))
        logits = []
        for member in self.shape.members:
            if member in self.heads:
                by_fold = torch.stack([head(examples) for head in self.heads[member]])
                logits.append((shares[..., None] * by_fold).sum(0))
            else:
                assert self.bank is not None
                pairs = self.weights.new_tensor(embedding_pairs(examples))
                logits.append(vote(self.bank, pairs, folds, self.shape.neighbours, self.shape.classes))
        return torch.stack(logits, dim=1).cpu().numpy()

    def combine(self, member_logits: np.ndarray) -> np.ndarray:
        return np.einsum("bmc,m->bc", member_logits, self.weights.cpu().numpy())

    def save(self, folder: Location) -> None:
        (folder / "teacher.json").write_json({"format": FORMAT, "shape": asdict(self.shape)})
        (folder / "teacher.safetensors").write_bytes(safetensors.torch.save(self.state_dict()))
        for name, array in vars(self.bank).items() if self.bank else ():
            with (folder / f"bank_{name}.npy").create() as file:
                np.save(file, array, allow_pickle=False)

    @classmethod
    def load(cls, folder: Location) -> "Teacher":
        description = (folder / "teacher.json").read_json()
        check_format(description["format"], FORMAT, folder)
        shape, bank = TeacherShape(**description["shape"]), None
        if "neighbours" in shape.members:
            names = ("embeddings", "labels", "folds")
            bank = Bank(*(np.load((folder / f"bank_{name}.npy").local(), mmap_mode="r") for name in names))
        teacher = cls(shape, bank)
        teacher.load_state_dict(safetensors.torch.load((folder / "teacher.safetensors").read_bytes()))
        return teacher
