"""Ray Data reading a worker's batches ahead of it.

The loop decides which rows make each batch. Ray's own split and shuffle would drop the remainder, and give an order
that depends on the number of workers and on where a run resumed.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from memeray.data.examples import Examples, parse_documents, read_documents
from memeray.data.preprocessing import Example
from memeray.store.location import Location

_BYTES_PER_TASK = 32 * 2**20
_READERS = 2


def _read_batches(plan: pa.Table, folder: Location) -> pa.Table:
    batches = [read_documents(folder, json.loads(ranges)) for ranges in plan["ranges"].to_pylist()]
    return pa.table({"documents": pa.array(batches, pa.list_(pa.large_binary()))})


@dataclass(frozen=True)
class RayFeed:
    examples: Examples

    def __call__(self, batches: Sequence[np.ndarray]) -> Iterator[list[Example]]:
        import ray.data

        size = sum(int(self.examples.index["size"].to_numpy()[batch].sum()) for batch in batches)
        if size <= _BYTES_PER_TASK:
            # Starting a pipeline takes longer than reading this little.
            yield from self.examples(batches)
            return
        plan = [{"ranges": json.dumps(list(self.examples.ranges(batch)))} for batch in batches]
        dataset: Any = ray.data.from_items(plan, override_num_blocks=min(len(plan), 1 + size // _BYTES_PER_TASK))
        options = dataset.context.execution_options
        options.preserve_order = True
        options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=8 * _BYTES_PER_TASK)
        # The tasks only wait for storage. Reserving no CPU, they run even when the workers hold them all.
        dataset = dataset.map_batches(
            _read_batches,
            fn_args=(self.examples.folder,),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=0,
            compute=ray.data.TaskPoolStrategy(size=_READERS),
        )
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            for documents in block["documents"]:
                yield parse_documents(documents.as_py())
