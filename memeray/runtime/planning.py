"""From the `cluster` settings and the nodes that exist, to what each worker gets."""

from dataclasses import dataclass, replace

from memeray.config.settings import Cluster

Nodes = list[dict[str, float]]

_CPUS_PER_GPU_WORKER = 2
_BYTES_PER_CPU_WORKER = 4 * 2**30
# A search learns nothing from trials that are still running.
_MOST_CPU_TRIALS = 4


@dataclass(frozen=True)
class Resources:
    workers: int
    cpus: int
    """For each worker, as are `gpus`."""
    gpus: float

    def __str__(self) -> str:
        return f"{self.workers} × ({self.cpus} CPU, {self.gpus:g} GPU)"

    @property
    def bundles(self) -> list[dict[str, float]]:
        return [{"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})] * self.workers

    @property
    def backend(self) -> str:
        # NCCL refuses two workers on one GPU.
        return "nccl" if self.gpus == 1 else "gloo"

    def places(self, nodes: Nodes) -> int:
        """How many such workers the nodes hold when idle."""
        by_cpus = [int(node.get("CPU", 0)) // self.cpus for node in nodes]
        if not self.gpus:
            return sum(by_cpus)
        return sum(map(min, by_cpus, (int(node.get("GPU", 0)) * int(1 / self.gpus) for node in nodes)))


def total(nodes: Nodes, resource: str) -> int:
    return int(sum(node.get(resource, 0) for node in nodes))


def plan_resources(settings: Cluster, nodes: Nodes) -> Resources:
    """Workers may take every CPU, because nothing that feeds them reserves one."""
    gpus = total(nodes, "GPU")
    gpus_each = float(gpus > 0) if settings.gpus_per_worker is None else settings.gpus_per_worker
    workers = settings.workers or (max(1, gpus) if gpus_each else 1)
    most = _CPUS_PER_GPU_WORKER if gpus_each else max(int(node.get("CPU", 0)) for node in nodes)
    fitting = (each for each in range(most, 1, -1) if Resources(workers, each, gpus_each).places(nodes) >= workers)
    # GPU nodes that an autoscaler has yet to add will have the CPUs.
    return Resources(workers, next(fitting, most if workers * gpus_each > gpus else 1), gpus_each)


def count_parallel_trials(settings: Cluster, trials: int, nodes: Nodes) -> int:
    one = replace(plan_resources(settings, nodes), workers=settings.workers or 1, cpus=1)
    fitting = one.places(nodes) // one.workers
    if not one.gpus:
        by_memory = sum(int(node.get("memory", 0)) // _BYTES_PER_CPU_WORKER for node in nodes if node.get("CPU"))
        fitting = min(fitting, by_memory // one.workers, _MOST_CPU_TRIALS)
    return min(trials, settings.parallel_trials or max(1, fitting))


def plan_decoding(pool: Resources, decoders: int | None, nodes: Nodes) -> tuple[Resources, int]:
    """The pool, and how many one-CPU tasks decode for it. With none, its actors decode for themselves."""
    cpus = total(nodes, "CPU")
    if decoders:
        pool = replace(pool, cpus=max(1, min(pool.cpus, (cpus - decoders) // pool.workers)))
    free = cpus - pool.workers * pool.cpus
    # Tasks that found no free CPU would leave the pool waiting for ever.
    return pool, min(free, (free if pool.gpus else 0) if decoders is None else decoders)
