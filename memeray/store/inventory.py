"""What a store holds, and removing what abandoned attempts left in it."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from memeray.errors import UserError
from memeray.store.artifacts import LEDGER, MANIFEST, Store
from memeray.store.entry import Entry
from memeray.store.location import Location

# Nothing else is listed or removed, in case the store shares its folder with other files.
_KEY = re.compile(r"[0-9a-f]{20}")
_ATTEMPT = re.compile(r"[0-9a-f]{8}|checkpoint")


def take_inventory(store: Store, clean_after_days: float | None = None) -> dict[str, Any]:
    """With `clean_after_days`, unpublished files go where nothing under their key has changed for that long."""
    if not store.root.is_folder():
        raise UserError(f"There is no store at {store.root}. Check --store.")
    artifacts, freed = [], 0
    for home, parts in _homes(store):
        manifest = (home / MANIFEST).read_json() if MANIFEST in parts else {}
        modified = max(entry.modified for entries in parts.values() for entry in entries)
        if clean_after_days is not None and time.time() - modified >= clean_after_days * 86400:
            for name in [name for name in parts if _ATTEMPT.fullmatch(name) and name != manifest.get("folder")]:
                (home / name).delete()
                freed += sum(entry.size for entry in parts.pop(name))
        if parts:
            artifacts.append(
                {
                    "stage": home.parent.name,
                    "key": home.name,
                    "state": "published" if manifest else "ledger" if LEDGER in parts else "unfinished",
                    "bytes": sum(entry.size for entries in parts.values() for entry in entries),
                    "modified": datetime.fromtimestamp(modified, UTC).isoformat(timespec="seconds"),
                    "uri": str(home / manifest["folder"] if manifest else home),
                    "names": manifest.get("names", {}),
                }
            )
    artifacts.sort(key=lambda artifact: artifact["modified"])
    totals = {"bytes": sum(artifact["bytes"] for artifact in artifacts)}
    return {"artifacts": artifacts} | totals | ({} if clean_after_days is None else {"freed_bytes": freed})


def _homes(store: Store) -> Iterator[tuple[Location, dict[str, list[Entry]]]]:
    """Each key's folder, with its files by the first part of their names."""
    for stage in store.root.folders():
        for home in (home for home in stage.folders() if _KEY.fullmatch(home.name)):
            parts = defaultdict(list)
            for entry in home.files(recursive=True):
                parts[entry.name.partition("/")[0]].append(entry)
            if any(name in (MANIFEST, LEDGER) or _ATTEMPT.fullmatch(name) for name in parts):
                yield home, parts
