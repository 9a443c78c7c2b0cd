"""The Ray cluster: the one that the job runs on, or one embedded in this process."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memeray.errors import UserError
from memeray.runtime.planning import Nodes


def is_embedded() -> bool:
    return not os.environ.get("RAY_ADDRESS")


def connect() -> None:
    """Does nothing the second time, so that a run with nothing to compute never starts Ray."""
    # Ray reads these when it is imported.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray's C++ core prints to the terminal, with a false alarm for every actor pool that Ray Data starts.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    # A killed job's claim on the CPUs would hold up the next one's Ray Data for three minutes.
    os.environ.setdefault("RAY_DATA_AUTOSCALING_REQUEST_EXPIRE_TIME_S", "20")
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


def live_nodes() -> Nodes:
    connect()
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def on_node(node_id: str | None = None) -> dict[str, str]:
    """A label selector. By default for the caller's own node, which the caller cannot outlive."""
    import ray

    return {"ray.io/node-id": node_id or ray.get_runtime_context().get_node_id()}
