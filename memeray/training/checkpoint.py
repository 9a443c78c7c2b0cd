"""A run's state in one safetensors file: the trainable parameters, their optimiser state, and how far it got."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors
import torch
from torch import Tensor

from memeray.errors import check_format
from memeray.models.backbone import save_tensors
from memeray.store.location import Location

FORMAT = 1


@dataclass
class Position:
    step: int = 0
    """Updates done."""
    epoch_sums: dict[str, float] = field(default_factory=dict)
    """Each term of the objective, summed over the rows of the epoch so far."""
    history: list[dict[str, float]] = field(default_factory=list)
    """One entry for each finished epoch."""
    rows_seen: int = 0
    seconds: float = 0.0
    """Spent on updates, waiting for data included."""
    finished: bool = False

    def summary(self) -> dict[str, Any]:
        return {"epochs": len(self.history), "history": self.history, "rows_per_second": self.rows_seen / self.seconds}


@dataclass
class State:
    parameters: dict[str, Tensor]
    optimiser: torch.optim.Optimizer
    position: Position = field(default_factory=Position)
    best: dict[str, Tensor] = field(default_factory=dict)
    """The parameters after the epoch with the best validation AUROC."""

    def save(self, location: Location) -> None:
        tensors = {f"best/{name}": tensor for name, tensor in self.best.items()}
        for name, parameter in self.parameters.items():
            tensors[f"parameter/{name}"] = parameter
            tensors |= {f"{kind}/{name}": tensor for kind, tensor in self.optimiser.state[parameter].items()}
        with location.staged() as file:
            save_tensors(file, tensors, memeray=json.dumps({"format": FORMAT, "position": asdict(self.position)}))

    @torch.no_grad()
    def restore(self, location: Location) -> None:
        with location.fetched() as path, safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["memeray"])
            check_format(description["format"], FORMAT, location)
            self.position = Position(**description["position"])
            for key in file.keys():  # noqa: SIM118
                kind, _, name = key.partition("/")
                parameter = self.parameters[name]
                tensor = file.get_tensor(key).to(parameter.device, copy=True)
                if kind == "parameter":
                    parameter.copy_(tensor)
                elif kind == "best":
                    self.best[name] = tensor
                else:
                    self.optimiser.state[parameter][kind] = tensor
