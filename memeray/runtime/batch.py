"""Batch jobs on Ray Data: one call for each shard, on tasks or on a pool of actors.

The callable reads its own shard. A separate read stage would need a CPU that a full-size pool does not leave.
"""

import json
import os
import pickle
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memeray.config.settings import Cluster
from memeray.errors import Failure, UserError
from memeray.runtime.cluster import connect, is_embedded, live_nodes
from memeray.runtime.planning import Resources, plan_decoding
from memeray.runtime.process import peak_memory, start_torch
from memeray.runtime.room import await_room, with_recovery

Take = Callable[[str, Any, dict[str, float]], None]
"""Given a shard's name, its result and its process's peak memory."""

# More would only wait for the interpreter's lock.
_MOST_THREADS = 8


@dataclass(frozen=True)
class Work:
    """Ray may do a shard twice, so its work must bear repeating."""

    make: Callable[[], Callable[..., Any]]
    """Called once in each process. What it makes turns a shard's name into a small result that JSON can hold."""
    has_model: bool = False
    """It runs on a pool of actors, which may use torch, and not as one-CPU tasks."""
    make_decoder: Callable[[], Callable[[str], Any]] | None = None
    """The part that needs only a CPU. What it gives for a shard is the work's second argument."""
    suits_threads: bool = False
    """It is light, and mostly outside the interpreter's lock, so that one machine need not start Ray for it."""


def _explained(error: UserError | Failure) -> str:
    """Returned and not raised, since Ray would bury it in a traceback."""
    return json.dumps({"mistake" if isinstance(error, UserError) else "failure": str(error)})


def _decode(row: dict[str, Any], work: Work) -> dict[str, Any]:
    assert work.make_decoder
    try:
        decoded = work.make_decoder()(row["item"])
    except (UserError, Failure) as error:
        decoded = error
    # Only on its way through Ray's object store.
    return row | {"decoded": pickle.dumps(decoded)}


class _Caller:
    def __init__(self, work: Work, pool: Resources | None) -> None:
        self.work, self.pool = work, pool
        self.made: Callable[..., Any] | None = None
        self.decoder: Callable[[str], Any] | None = None

    def __call__(self, row: dict[str, Any]) -> dict[str, str]:
        try:
            # Made here and not in the constructor, whose errors Ray answers by restarting the actor.
            if self.made is None:
                if self.pool:
                    start_torch(self.pool)
                self.made = self.work.make()
            outcome = json.dumps({"result": self.made(row["item"], *self._decoded(row)), "memory": peak_memory()})
        except (UserError, Failure) as error:
            outcome = _explained(error)
        return {"item": row["item"], "outcome": outcome}

    def _decoded(self, row: dict[str, Any]) -> list[Any]:
        if self.work.make_decoder is None:
            return []
        if "decoded" not in row:
            self.decoder = self.decoder or self.work.make_decoder()
            return [self.decoder(row["item"])]
        if isinstance(decoded := pickle.loads(row["decoded"]), Exception):
            raise decoded
        return [decoded]


def map_shards(work: Work, shards: Sequence[str], settings: Cluster, take: Take) -> None:
    """Each shard is taken once, while later ones are under way."""
    if work.suits_threads and is_embedded():
        _on_threads(work.make(), shards, take)
    else:
        _on_ray(work, shards, settings, take)


def _on_threads(call: Callable[[str], Any], shards: Sequence[str], take: Take) -> None:
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        try:
            for shard, result in zip(shards, threads.map(call, shards), strict=True):
                take(shard, result, peak_memory())
        finally:
            threads.shutdown(cancel_futures=True)


def _on_ray(work: Work, shards: Sequence[str], settings: Cluster, take: Take) -> None:
    connect()
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError
    from ray.exceptions import ObjectLostError, RayActorError

    left = dict.fromkeys(shards)

    def run(pool: Resources | None) -> None:
        dataset: Any = ray.data.from_items(list(left), override_num_blocks=len(left))
        dataset = _on_pool(dataset, work, pool, settings) if pool else dataset.map(lambda row: _Caller(work, None)(row))
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for row in block.to_pylist():
                outcome = json.loads(row["outcome"])
                if "result" not in outcome:
                    raise UserError(outcome["mistake"]) if "mistake" in outcome else Failure(outcome["failure"])
                take(row["item"], outcome["result"], outcome["memory"])
                del left[row["item"]]

    if work.has_model:
        with_recovery(run, settings, (RayActorError, ObjectLostError, ExecutionTimeoutError), most_workers=len(shards))
    while left:
        await_room(lambda nodes: Resources(1, 1, 0))
        # Ray Data gives up where other jobs have held every CPU for a long time.
        with suppress(ExecutionTimeoutError):
            run(None)


def _on_pool(dataset: Any, work: Work, pool: Resources, settings: Cluster) -> Any:
    import ray.data

    if work.make_decoder:
        pool, decoders = plan_decoding(pool, settings.decoders, live_nodes())
        if decoders:
            dataset = dataset.map(
                _decode, fn_args=(work,), num_cpus=1, compute=ray.data.TaskPoolStrategy(size=decoders)
            )
    # Ray 2.64 drops `max_restarts`. Without it, a shard waits for ever on an actor whose node is gone.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return dataset.map(
            _Caller,
            fn_constructor_args=(work, pool),
            compute=ray.data.ActorPoolStrategy(size=pool.workers, max_tasks_in_flight_per_actor=2),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            max_restarts=0,
        )
