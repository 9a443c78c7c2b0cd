"""Whether other nodes can see a path of this one."""

from pathlib import Path

from memeray.runtime import autoscaler
from memeray.runtime.cluster import connect, is_embedded, live_nodes, on_node

_PROBE_SECONDS = 60


def has_other_nodes() -> bool:
    """Now, or once the autoscaler has added them."""
    return not is_embedded() and (len(live_nodes()) > 1 or bool(autoscaler.can_grow()))


def unshared(paths: list[Path]) -> list[Path]:
    connect()
    import ray

    here = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    if not others:
        # There is no node to ask yet. A shared volume would at least be a mount of its own.
        return [path for path in paths if path.stat().st_dev == Path("/").stat().st_dev]
    missing = ray.remote(num_cpus=0)(lambda: [path for path in paths if not path.exists()])
    probes = [missing.options(label_selector=on_node(node)).remote() for node in others]
    answers, unanswered = ray.wait(probes, num_returns=len(probes), timeout=_PROBE_SECONDS)
    for probe in unanswered:
        ray.cancel(probe)
    return [path for answer in ray.get(answers) for path in answer]
