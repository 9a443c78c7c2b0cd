"""The offline teacher: small members on frozen embeddings, whose logits are combined."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from memeray.data.preprocessing import Example
from memeray.data.roles import NO_FOLD
from memeray.errors import check_format
from memeray.models.arrays import stack
from memeray.models.heads import Head, HeadShape, unit_scale
from memeray.models.neighbours import Bank, vote
from memeray.store.location import Location

FORMAT = 1

_COMMON_WIDTH = 512
_HIDDEN_WIDTH = 256
_DROPOUT = 0.5


@dataclass(frozen=True)
class TeacherShape:
    kinds: Sequence[str]
    folds: int
    neighbours: int
    classes: int
    widths: dict[str, int]
    """Of the embeddings: `image`, `text` and `sentence`, and of further encoders `image_2` and so on."""

    @property
    def members(self) -> dict[str, tuple[str, list[str]]]:
        """Each one's kind, and the embeddings that it reads."""
        words = "sentence" if "sentence" in self.widths else "text"
        members = {}
        for kind in self.kinds:
            reads = [words] if kind == "text" else ["image", "text"]
            for ending in (name.removeprefix(reads[0]) for name in self.widths if name.startswith(reads[0])):
                members[kind + ending] = kind, [name + ending for name in reads]
        return members


class MemberHead(nn.Module):
    """An MLP on one embedding. Two are first mapped to one width, normalised and multiplied, as in Hate-CLIPper."""

    def __init__(self, shape: TeacherShape, reads: list[str]) -> None:
        super().__init__()
        self.reads = reads
        self.maps = nn.ModuleList(nn.Linear(shape.widths[name], _COMMON_WIDTH) for name in reads if len(reads) > 1)
        width = _COMMON_WIDTH if self.maps else shape.widths[reads[0]]
        self.head = Head(width, HeadShape("mlp", shape.classes, _HIDDEN_WIDTH, _DROPOUT))

    def forward(self, examples: Sequence[Example], seeds: np.ndarray | None = None) -> Tensor:
        return self.head.logits(self.hidden(examples, seeds))

    def hidden(self, examples: Sequence[Example], seeds: np.ndarray | None = None) -> Tensor:
        features, *others = (unit_scale(stack(examples, name, next(self.parameters()).device)) for name in self.reads)
        if others:
            features = unit_scale(self.maps[0](features)) * unit_scale(self.maps[1](*others))
        return self.head.hidden(features, seeds)


def embedding_pairs(examples: Sequence[Example], names: list[str]) -> np.ndarray:
    """[rows, names, width]."""
    return np.array([[example[name] for name in names] for example in examples])


class Teacher(nn.Module):
    """`heads[member][fold]` is fitted on the training rows outside that fold. The other members have a bank."""

    weights: Tensor
    offsets: Tensor

    def __init__(self, shape: TeacherShape, banks: dict[str, Bank]) -> None:
        super().__init__()
        self.shape, self.banks, members = shape, banks, shape.members
        self.heads = {
            name: [MemberHead(shape, reads) for _ in range(shape.folds)]
            for name, (kind, reads) in members.items()
            if kind != "neighbours"
        }
        for name, heads in self.heads.items():
            self.add_module(name, nn.ModuleList(heads))
        self.register_buffer("weights", torch.full([len(members)], 1 / len(members)))
        self.register_buffer("offsets", torch.zeros(shape.classes))

    @torch.inference_mode()
    def member_logits(self, examples: Sequence[Example], folds: np.ndarray) -> np.ndarray:
        """[batch, members, classes]. A row with a fold is scored by that fold's heads, any other by their mean."""
        own = folds[None] == np.arange(self.shape.folds)[:, None]
        shares = self.weights.new_tensor(np.where(folds == NO_FOLD, 1 / self.shape.folds, own))
        logits = []
        for member, (_, reads) in self.shape.members.items():
            if member in self.heads:
                by_fold = torch.stack([head(examples) for head in self.heads[member]])
                logits.append((shares[..., None] * by_fold).sum(0))
            else:
                pairs = self.weights.new_tensor(embedding_pairs(examples, reads))
                logits.append(vote(self.banks[member], pairs, folds, self.shape.neighbours, self.shape.classes))
        return torch.stack(logits, dim=1).cpu().numpy()

    def combine(self, member_logits: np.ndarray) -> np.ndarray:
        return np.einsum("bmc,m->bc", member_logits, self.weights.cpu().numpy()) + self.offsets.cpu().numpy()

    def save(self, folder: Location) -> None:
        (folder / "teacher.json").write_json({"format": FORMAT, "shape": asdict(self.shape)})
        (folder / "teacher.safetensors").write_bytes(safetensors.torch.save(self.state_dict()))
        for member, bank in self.banks.items():
            for name, array in vars(bank).items():
                with (folder / f"{member}/{name}.npy").create() as file:
                    np.save(file, array, allow_pickle=False)

    @classmethod
    def load(cls, folder: Location) -> "Teacher":
        description = (folder / "teacher.json").read_json()
        check_format(description["format"], FORMAT, folder)
        shape = TeacherShape(**description["shape"])
        banks = {
            member: Bank(
                *(np.load((folder / f"{member}/{own.name}.npy").local(), mmap_mode="r") for own in fields(Bank))
            )
            for member, (kind, _) in shape.members.items()
            if kind == "neighbours"
        }
        teacher = cls(shape, banks)
        teacher.load_state_dict(safetensors.torch.load((folder / "teacher.safetensors").read_bytes()))
        return teacher
