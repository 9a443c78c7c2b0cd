"""Whether the cluster can get more nodes. Ray has no public call for this, so the autoscaler's reports are read."""

import json
from typing import Any

from memeray.runtime.cluster import is_embedded


def _reports() -> tuple[Any, dict[str, Any]]:
    """Autoscaler v2's, and v1's."""
    import ray
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    gcs = ray._private.worker.global_worker.gcs_client  # type: ignore[attr-defined]
    first = json.loads(gcs.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None) or "{}")
    return GetClusterStatusReply.FromString(gcs.get_cluster_status()), first.get("autoscaler_report") or {}


def can_grow() -> bool | None:
    """None while a cluster that has just started has not said."""
    if is_embedded():
        return False
    second, first = _reports()
    if any(node.ray_node_type_name for node in second.cluster_resource_state.node_states):
        return True
    if second.autoscaling_state.autoscaler_state_version:
        return False
    # Nodes that were started by hand each get a type of their own, named for their id.
    types = first.get("active_nodes")
    return not all(name.startswith("node_") and len(name) > 32 for name in types) if types else None


def has_given_up_on(placement_group_id: str) -> bool:
    """Autoscaler v2 lists what no group of nodes could hold within its limits."""
    refused = _reports()[0].autoscaling_state.infeasible_gang_resource_requests
    return any(request.details.startswith(placement_group_id) for request in refused)
