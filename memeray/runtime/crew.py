"""One trial's workers, which outlive it: the calling actor, and as many helpers as DDP needs."""

import socket
from collections.abc import Callable
from concurrent.futures import as_completed
from functools import partial
from typing import Any

from memeray.errors import Divergence
from memeray.runtime.planning import Resources
from memeray.runtime.process import in_background, start_torch

Work = Callable[..., dict[str, Any]]
"""Every worker gets a copy, which may keep what it loads. The first worker's result is kept."""


class _Worker:
    def __init__(self, work: Work, resources: Resources) -> None:
        start_torch(resources)
        self.work, self.resources = work, resources

    def join(self, rank: int, host: str, port: int, listener: int | None = None) -> None:
        import torch.distributed as dist

        workers = self.resources.workers
        meeting = dist.TCPStore(host, port, workers, is_master=rank == 0, master_listen_fd=listener)
        dist.init_process_group(self.resources.backend, store=meeting, rank=rank, world_size=workers)

    def call(self, *arguments: Any) -> dict[str, Any]:
        try:
            return self.work(*arguments)
        except Divergence as error:
            return {"mistake": str(error)}


class Crew:
    def __init__(self, work: Work, resources: Resources) -> None:
        import ray

        self.first = _Worker(work, resources)
        helper: Any = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(_Worker)
        self.helpers = [helper.remote(work, resources) for _ in range(1, resources.workers)]
        if self.helpers:
            # Bound here, since torch would listen on every interface.
            listener = socket.create_server((ray.util.get_node_ip_address(), 0))
            host, port = listener.getsockname()
            joined = [own.join.remote(rank, host, port) for rank, own in enumerate(self.helpers, start=1)]
            self.first.join(0, host, port, listener.detach())
            ray.get(joined)

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        if not self.helpers:
            return self.first.call(*arguments)
        others = [helper.call.remote(*arguments).future() for helper in self.helpers]
        # In a thread, since it would otherwise wait for the gradients of a helper that has failed.
        own = in_background(partial(self.first.call, *arguments))
        for finished in as_completed([own, *others]):
            finished.result()
        return own.result()
