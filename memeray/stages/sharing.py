"""On several nodes, what only one of them can reach is refused before any work."""

import uuid
from pathlib import Path

from memeray.errors import UserError
from memeray.runtime.sharing import has_other_nodes, unshared
from memeray.store.artifacts import Store
from memeray.store.location import Location
from memeray.tracking.tracker import Tracker


def require_shared_store(store: Store, tracker: Tracker) -> None:
    if not has_other_nodes():
        return
    if not store.root.is_remote:
        store.create()
        # Every node may have a folder of that name, but not with this file in it.
        marker = store.root / f".probe-{uuid.uuid4().hex}"
        marker.write_bytes(b"")
        try:
            if unshared([marker.local()]):
                raise _only_here(f"The store {store.root}")
        finally:
            marker.delete()
    if tracker.is_on_this_machine:
        raise UserError(
            f"MLflow's database {tracker.shown_uri} is a file, which a cluster of several nodes cannot share. "
            "Set MLFLOW_TRACKING_URI to a tracking server."
        )


def require_shared(locations: list[Location]) -> None:
    paths = [Path(location.path) for location in locations if not location.is_remote]
    if paths and has_other_nodes() and (missing := unshared(paths)):
        raise _only_here(str(missing[0]))


def _only_here(what: str) -> UserError:
    return UserError(
        f"{what} is on this node's own disk, which the cluster's other nodes cannot see. "
        "Use an s3:// address, or a volume that every node mounts at that path."
    )
