"""Batch jobs on Ray Data: one call for each shard, on tasks or on a pool of actors.

The callable reads its own shard. A separate read stage would need a CPU that a full-size pool does not leave.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memeray.errors import UserError
from memeray.runtime.cluster import Resources, connect
from memeray.runtime.process import peak_memory, start_torch

Work = Callable[[str], Any]
"""From a shard's name to a small result that JSON can hold. Ray may call it again, so it must bear repeating."""


class _Caller:
    def __init__(self, make_work: Callable[[], Work], pool: Resources | None) -> None:
        self.make_work, self.pool = make_work, pool
        self.work: Work | None = None

    def __call__(self, row: dict[str, str]) -> dict[str, str]:
        try:
            # Made here and not in the constructor, whose errors Ray answers by restarting the actor.
            if self.work is None:
                if self.pool:
                    start_torch(self.pool)
                self.work = self.make_work()
            outcome = {"result": self.work(row["item"]), "memory": peak_memory()}
        except UserError as error:
            outcome = {"mistake": str(error)}
        return {"item": row["item"], "outcome": json.dumps(outcome)}


def map_shards(
    make_work: Callable[[], Work], shards: Sequence[str], pool: Resources | None = None
) -> Iterator[tuple[str, Any, dict[str, float]]]:
    """Each shard's name, its result and its process's peak memory, as they finish.

    With a `pool`, each actor makes its work once and may use torch. Without, the work runs as one-CPU tasks.
    """
    connect()
    import ray.data

    dataset: Any = ray.data.from_items(list(shards), override_num_blocks=len(shards))
    if pool is None:

        def call(row: dict[str, str]) -> dict[str, str]:
            return _Caller(make_work, None)(row)

        dataset = dataset.map(call)
    else:
        dataset = dataset.map(
            _Caller,
            fn_constructor_args=(make_work, pool),
            compute=ray.data.ActorPoolStrategy(size=min(pool.workers, len(shards)), max_tasks_in_flight_per_actor=2),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
        )
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for row in block.to_pylist():
            outcome = json.loads(row["outcome"])
            if "mistake" in outcome:
                raise UserError(outcome["mistake"])
            yield row["item"], outcome["result"], outcome["memory"]
