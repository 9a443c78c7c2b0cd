"""The shards that a batch stage has finished, so that another attempt need not compute them again."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from memeray.store.artifacts import digest
from memeray.store.location import Location


@dataclass(frozen=True)
class FinishedShards:
    records: Location
    """Shared by all attempts."""
    draft: Location
    file_of: Callable[[str], str] | None
    """The name in the draft of what a shard's work writes, if it writes anything."""

    def add(self, shard: str, result: Any) -> None:
        record = {"draft": self.draft.name, "result": result, "size": self._size(shard)}
        (self.records / digest(shard)).write_bytes(json.dumps(record).encode())

    def adopt(self, shards: Iterable[str]) -> dict[str, Any]:
        """Their results. Files are copied, since the attempt that wrote them may be alive, and may yet publish."""

        def adopted(shard: str) -> tuple[str, Any] | None:
            try:
                record = (self.records / digest(shard)).read_json()
                if self.file_of:
                    name = self.file_of(shard)
                    (self.draft.parent / record["draft"] / name).copy_to(self.draft / name)
            except (FileNotFoundError, json.JSONDecodeError):
                return None
            # A machine that loses its power can leave a file cut short.
            return (shard, record["result"]) if self._size(shard) == record["size"] else None

        recorded = {entry.name for entry in self.records.files()}
        return dict(filter(None, self.records.map(adopted, [own for own in shards if digest(own) in recorded])))

    def _size(self, shard: str) -> int | None:
        entry = (self.draft / self.file_of(shard)).stat() if self.file_of else None
        return entry.size if entry else None
