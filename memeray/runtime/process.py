"""Within one process: starting torch, a second thread, peak memory."""

import ctypes
import os
import platform
import resource
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from memeray.runtime.planning import Resources

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def start_torch(resources: Resources) -> None:
    if not resources.gpus:
        # Ray leaves a node's GPUs visible to a process that reserved none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    torch.set_num_threads(resources.cpus)
    keep_freed_memory()


def in_background(function: Callable[[], Any]) -> Future[Any]:
    """Unlike an executor's, this thread does not hold up the process's exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def peak_memory() -> dict[str, float]:
    """Of the calling process, in MB."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peaks = {"peak_memory_mb": resident / (2**20 if sys.platform == "darwin" else 2**10)}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        peaks["peak_gpu_memory_mb"] = torch.cuda.max_memory_allocated() / 2**20
    return peaks


def keep_freed_memory() -> None:
    """glibc returns each large block to the kernel, so that every step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
