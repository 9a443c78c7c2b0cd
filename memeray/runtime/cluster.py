"""The Ray cluster: the one that the job runs on, or one embedded in this process."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from memeray.config import settings as config
from memeray.errors import UserError
from memeray.progress import say

_CPUS_PER_GPU_WORKER = 2
# Each takes a model's memory, and a search learns nothing from trials that are still running.
_MOST_CPU_TRIALS = 4


@dataclass(frozen=True)
class Resources:
    workers: int
    cpus: int
    """For each worker, as are `gpus`."""
    gpus: float

    @property
    def backend(self) -> str:
        # NCCL refuses two workers on one GPU.
        return "nccl" if self.gpus == 1 else "gloo"


def connect() -> None:
    """Does nothing the second time, so that a run with nothing to compute never starts Ray."""
    # Ray reads these when it is imported.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray's C++ core prints to the terminal, with a false alarm for every actor pool that Ray Data starts.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        # Despite its name this also works on Linux, and keeps every port on 127.0.0.1.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Ray ends an idle process after a second, and the feed's next window would start and import a new one.
        os.environ.setdefault("RAY_idle_worker_killing_time_threshold_ms", "120000")
    import ray

    if ray.is_initialized():
        return
    # Without an address Ray would attach to any cluster, living or dead, that left its address file behind.
    embedded = {"address": "local", "include_dashboard": False}
    try:
        with _stderr_discarded():
            ray.init(
                **({"address": address} if address else embedded), logging_level=logging.ERROR, log_to_driver=False
            )
    except (ConnectionError, ValueError) as error:
        if not address:
            raise
        raise UserError(
            f"Cannot join a Ray cluster at RAY_ADDRESS={address} ({str(error).splitlines()[0]}). Give the head's "
            "HOST:PORT, use `ray job submit` for an http:// address, or unset it to run on this machine."
        ) from None
    configure_ray_data()


@contextmanager
def _stderr_discarded() -> Iterator[None]:
    """Ray's C++ core greets the terminal while it starts, past Python's logging. Failures still raise."""
    sys.stderr.flush()
    original = os.dup(2)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)


def configure_ray_data() -> None:
    from ray.data import DataContext

    context = DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    for name in ("ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _nodes() -> list[dict[str, float]]:
    connect()
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def find_resources(settings: config.Cluster) -> Resources:
    return plan_resources(settings, _nodes(), can_grow=bool(os.environ.get("RAY_ADDRESS")))


def find_trial_resources(settings: config.Cluster, trials: int) -> tuple[Resources, int]:
    return plan_trials(settings, trials, _nodes(), can_grow=bool(os.environ.get("RAY_ADDRESS")))


def plan_trials(
    settings: config.Cluster, trials: int, nodes: list[dict[str, float]], can_grow: bool
) -> tuple[Resources, int]:
    """One trial's resources, and how many trials run at a time."""
    cpus, gpus = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    gpus_each = float(gpus > 0) if settings.gpus_per_worker is None else settings.gpus_per_worker
    workers = settings.workers or 1
    fitting = min(cpus // workers, gpus * int(1 / gpus_each) // workers if gpus_each else _MOST_CPU_TRIALS)
    parallel = min(trials, settings.parallel_trials or max(1, int(fitting)))
    together = plan_resources(settings.model_copy(update={"workers": workers * parallel}), nodes, can_grow)
    return replace(together, workers=workers), parallel


def plan_resources(settings: config.Cluster, nodes: list[dict[str, float]], can_grow: bool) -> Resources:
    """Workers may take every CPU, because nothing that feeds them reserves one."""
    node_cpus = [int(node.get("CPU", 0)) for node in nodes]
    cpus, gpus = sum(node_cpus), sum(node.get("GPU", 0) for node in nodes)
    gpus_each = float(gpus > 0) if settings.gpus_per_worker is None else settings.gpus_per_worker
    workers = settings.workers or (max(1, int(gpus)) if gpus_each else 1)
    if workers > cpus or workers * gpus_each > gpus:
        asked = f"{workers} workers with a CPU and {gpus_each:g} GPUs each were asked for"
        if not can_grow:
            raise UserError(
                f"{asked}, and this machine has {cpus} CPUs and {gpus:g} GPUs. "
                "Lower cluster.workers or cluster.gpus_per_worker."
            )
        say(f"{asked}, and the cluster has {cpus} CPUs and {gpus:g} GPUs. The job will wait for more nodes.")
    most = _CPUS_PER_GPU_WORKER if gpus_each else max(node_cpus)
    fitting = (each for each in range(most, 1, -1) if sum(own // each for own in node_cpus) >= workers)
    return Resources(workers, next(fitting, 1), gpus_each)
