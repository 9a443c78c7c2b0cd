"""This process's place among the workers. Outside a process group it is the only one."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_share(rows: np.ndarray) -> np.ndarray:
    """Every row goes to exactly one worker, so a share may be shorter than another, or empty."""
    return rows[rank() :: world_size()]


def sum_over_workers(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def agree(number: int, device: torch.device) -> bool:
    """Whether every worker holds the same number. All get the same answer."""
    numbers = torch.zeros(world_size(), dtype=torch.long, device=device)
    numbers[rank()] = number
    return bool((sum_over_workers(numbers) == number).all())
