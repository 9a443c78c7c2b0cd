"""Finding workers a place: waiting for it aloud, refusing what can never fit, and starting again after a loss."""

import gc
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from memeray.config.settings import Cluster
from memeray.errors import UserError
from memeray.progress import say
from memeray.runtime import autoscaler
from memeray.runtime.cluster import connect, is_embedded, live_nodes
from memeray.runtime.planning import Nodes, Resources, count_parallel_trials, plan_resources, total

Result = TypeVar("Result")

_POLL_SECONDS = 3
_FIRST_NOTICE_SECONDS = 8
_NOTICE_SECONDS = 60
_REFUSALS_IN_A_ROW = 5
_FAILURES_IN_A_ROW = 3
_HEALTHY_SECONDS = 900


def has_room_for_two(settings: Cluster) -> bool:
    nodes = live_nodes()
    one = plan_resources(settings, nodes)
    return one.places(nodes) >= 2 * one.workers or bool(autoscaler.can_grow())


def await_room(plan: Callable[[Nodes], Resources]) -> Resources:
    """Returns once the workers could start. Asking is also what makes an autoscaler add nodes."""
    connect()
    from ray.util import placement_group, remove_placement_group

    notice = time.monotonic() + _FIRST_NOTICE_SECONDS
    while True:
        require_possible(asked := plan(live_nodes()))
        group, refusals = placement_group(asked.bundles), 0
        try:
            while not group.wait(_POLL_SECONDS):
                # After an error, Ray Data's actors live as long as a cycle of references to them.
                gc.collect()
                # The autoscaler also gives up on workers whose nodes are only busy.
                is_refused = asked.places(live_nodes()) < asked.workers and autoscaler.has_given_up_on(group.id.hex())
                if (refusals := refusals + 1 if is_refused else 0) >= _REFUSALS_IN_A_ROW:
                    raise _never(asked, "its autoscaler cannot add the nodes for that")
                if time.monotonic() > notice:
                    say(waiting_for(asked))
                    notice = time.monotonic() + _NOTICE_SECONDS
                if plan(live_nodes()) != asked:
                    break
                require_possible(asked)
            else:
                return asked
        finally:
            remove_placement_group(group)


def await_trials(settings: Cluster, trials: int) -> tuple[Resources, int]:
    """One trial's resources, once there is room for it, and how many trials run at a time."""
    workers = settings.workers or 1

    def plan(nodes: Nodes) -> Resources:
        together = workers * count_parallel_trials(settings, trials, nodes)
        return plan_resources(settings.model_copy(update={"workers": together}), nodes)

    require_possible(plan(live_nodes()))
    return await_room(lambda nodes: replace(plan(nodes), workers=workers)), plan(live_nodes()).workers // workers


def waiting_for(asked: Resources) -> str:
    import ray

    free = ray.available_resources()
    return (
        f"Waiting for {asked}. {_what_exists()}, with {free.get('CPU', 0):g} CPU and {free.get('GPU', 0):g} GPU free."
    )


def require_possible(asked: Resources) -> None:
    if asked.places(live_nodes()) < asked.workers and autoscaler.can_grow() is False:
        raise _never(asked, "it cannot grow")


def with_recovery(
    run: Callable[[Resources], Result],
    settings: Cluster,
    losses: tuple[type[BaseException], ...],
    most_workers: int | None = None,
) -> Result:
    """`run` carries on from what it has stored. Ray's own restart would wait for ever for a node that is gone."""
    failures = 0
    while True:
        resources = await_room(partial(_plan, settings, most_workers, failures > 0))
        if failures:
            say(f"Carrying on with {resources}.")
        started = time.monotonic()
        try:
            return run(resources)
        except losses as error:
            failures = 1 if time.monotonic() - started > _HEALTHY_SECONDS else failures + 1
            if failures > _FAILURES_IN_A_ROW:
                raise
            say(f"A worker was lost ({type(error).__name__}).")


def _plan(settings: Cluster, most_workers: int | None, may_shrink: bool, nodes: Nodes) -> Resources:
    asked = plan_resources(settings, nodes)
    asked = replace(asked, workers=min(asked.workers, most_workers or asked.workers))
    if may_shrink and 0 < asked.places(nodes) < asked.workers and not autoscaler.can_grow():
        asked = replace(asked, workers=asked.places(nodes))
    return asked


def _what_exists() -> str:
    nodes = live_nodes()
    where = "This machine has" if is_embedded() else f"The cluster's {len(nodes)} nodes have"
    return f"{where} {total(nodes, 'CPU')} CPU and {total(nodes, 'GPU')} GPU"


def _never(asked: Resources, cause: str) -> UserError:
    return UserError(
        f"The workers need {asked}. {_what_exists()}, and {cause}. "
        "Lower cluster.workers, cluster.gpus_per_worker or cluster.parallel_trials."
    )
