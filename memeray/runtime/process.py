"""What a process that runs a model does first, and what it measures."""

import os
import resource
import sys

from memeray.runtime.cluster import Resources


def start_torch(resources: Resources) -> None:
    if not resources.gpus:
        # Ray leaves a node's GPUs visible to a process that reserved none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    from memeray.models.compute import keep_freed_memory

    torch.set_num_threads(resources.cpus)
    keep_freed_memory()


def peak_memory() -> dict[str, float]:
    """Of the calling process, in MB."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peaks = {"peak_memory_mb": resident / (2**20 if sys.platform == "darwin" else 2**10)}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        peaks["peak_gpu_memory_mb"] = torch.cuda.max_memory_allocated() / 2**20
    return peaks
