"""Reading a worker's batches ahead of it: from object storage with Ray Data, and from a disk on one thread.

The loop decides which rows make each batch. Ray's own split and shuffle would drop the remainder, and give an order
that depends on the number of workers and on where a run resumed.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from memeray.data.examples import Examples, parse_documents, read_documents
from memeray.data.preprocessing import Example
from memeray.runtime.cluster import configure_ray_data, on_node
from memeray.store.location import Location

_TASKS_PER_WINDOW = 8
_READERS = 2


def _read_batches(plan: pa.Table) -> pa.Table:
    batches = [read_documents(json.loads(ranges)) for ranges in plan["ranges"].to_pylist()]
    return pa.table({"documents": pa.array(batches, pa.list_(pa.large_binary()))})


@dataclass(frozen=True)
class RayFeed:
    """Reads a window of batches while the worker uses the one before.

    Not one long pipeline: held back by a slower consumer, Ray Data's scheduler spins, which halved the training rate.
    """

    examples: Examples
    window_bytes: int = 256 * 2**20

    def __call__(self, batches: Sequence[np.ndarray]) -> Iterator[list[Example]]:
        row_sizes = self.examples.index["size"].to_numpy()
        ends = np.cumsum([row_sizes[batch].sum() for batch in batches])
        if not batches or ends[-1] <= self.window_bytes // _TASKS_PER_WINDOW:
            # Starting a pipeline takes longer than reading this little.
            yield from self.examples(batches)
            return
        grouped = itertools.groupby(zip(ends // self.window_bytes, batches, strict=True), key=itemgetter(0))
        windows = [[batch for _, batch in window] for _, window in grouped]
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self._read, windows[0])
            for following in [*windows[1:], None]:
                window = ahead.result()
                if following:
                    ahead = reader.submit(self._read, following)
                yield from window

    def _read(self, batches: list[np.ndarray]) -> Iterable[list[Example]]:
        if not Location(self.examples.index["file"].iloc[0]).is_remote:
            return list(self.examples(batches))
        import ray.data

        configure_ray_data()
        plan = [{"ranges": json.dumps(self.examples.ranges(batch))} for batch in batches]
        dataset: Any = ray.data.from_items(plan, override_num_blocks=min(len(plan), _TASKS_PER_WINDOW))
        dataset.context.execution_options.preserve_order = True
        # The tasks only wait for storage. Reserving no CPU, they run even when the workers hold them all.
        dataset = dataset.map_batches(
            _read_batches,
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=0,
            label_selector=on_node(),
            compute=ray.data.TaskPoolStrategy(size=_READERS),
        )
        try:
            blocks = ray.get(dataset.to_arrow_refs())
        except ray.exceptions.RayTaskError:
            # Read here, a damaged file or a refusal raises its own clear error, and a passing fault none.
            blocks = [_read_batches(pa.Table.from_pylist(plan))]
        return (parse_documents(documents.as_py()) for block in blocks for documents in block["documents"])
