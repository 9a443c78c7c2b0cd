"""A run as this process knows it, and bringing MLflow up to date with it."""

import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from memeray.config.settings import flatten
from memeray.store.location import Location

if TYPE_CHECKING:
    from mlflow import MlflowClient

PARENT = "mlflow.parentRunId"


def _now() -> int:
    return int(time.time() * 1000)


@dataclass(eq=False)
class Run:
    """Changing it calls no server. `send` empties `tags`, `points` and `folders` as MLflow takes them."""

    experiment_id: str
    key: str
    name: str
    params: dict[str, str]
    tags: dict[str, str] = field(default_factory=dict)
    links: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Tags that name another run, by its key and its id. The id is empty if MLflow had not given one."""
    points: list[tuple[str, float, int, int]] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    status: str = "RUNNING"
    sent_status: str = ""
    started: int = field(default_factory=_now)
    ended: int | None = None
    attempt: str = field(default_factory=lambda: f"{time.time_ns()}-{uuid.uuid4().hex[:8]}")
    """Sorts by age, so that a run is sent after those that it links to."""
    id: str = ""
    earlier_steps: dict[str, int] = field(default_factory=dict)
    """How far an interrupted attempt took each curve."""

    def log(self, figures: Mapping[str, Any], step: int = 0) -> None:
        """Every number among `figures`, under its dotted name."""
        now = _now()
        numbers = ((name, value) for name, value in flatten(figures).items() if isinstance(value, int | float))
        # A name can hold users' words, and MLflow refuses a whole batch for one character that it dislikes.
        self.points.extend([(re.sub(r"[^\w./ -]", "_", name), float(value), now, step) for name, value in numbers])

    def attach(self, folder: Location) -> None:
        self.folders.append(str(folder))

    def end(self, status: str) -> None:
        if self.status == "RUNNING":
            self.ended, self.status = _now(), status

    @property
    def is_sent(self) -> bool:
        return not (self.tags or self.points or self.folders) and self.status == self.sent_status


def run_of(client: "MlflowClient", experiment_id: str, key: str) -> str:
    """The id of the latest run for an artifact, or nothing."""
    found = client.search_runs([experiment_id], f"tags.`memeray.key` = '{key}'", max_results=1)
    return found[0].info.run_id if found else ""


def send(client: "MlflowClient", run: Run) -> None:
    """Bears repeating after a failure at any point."""
    from mlflow.entities import Metric, RunTag

    status = run.status
    if not run.id:
        _open(client, run)
    tags, points = run.tags.copy(), run.points.copy()
    metrics = [Metric(*point) for point in points if point[3] > run.earlier_steps.get(point[0], -1)]
    client.log_batch(run.id, metrics, tags=[RunTag(*tag) for tag in tags.items()])
    del run.points[: len(points)]
    for name, value in tags.items():
        if run.tags[name] == value:
            del run.tags[name]
    while run.folders:
        # A job that lost the race to publish has removed its folder.
        if (folder := Location(run.folders[0])).is_folder():
            client.log_artifacts(run.id, str(folder.local()))
        del run.folders[0]
    if status != run.sent_status:
        if status == "RUNNING":
            client.update_run(run.id, status)
        elif status == "FINISHED" or client.get_run(run.id).info.status != "FINISHED":
            # Two jobs that want one artifact share its run, and the one that failed has nothing to add.
            client.set_terminated(run.id, status, run.ended)
        run.sent_status = status


def _open(client: "MlflowClient", run: Run) -> None:
    """An interrupted attempt's run is carried on, so that none stays RUNNING and its curves stay whole."""
    from mlflow.entities import Param

    links = {tag: known or run_of(client, run.experiment_id, key) for tag, (key, known) in run.links.items()}

    def is_own(other: Any) -> bool:
        if PARENT in links:
            return other.data.tags.get(PARENT) == links[PARENT]
        return other.info.status != "FINISHED" or other.data.tags.get("memeray.attempt") == run.attempt

    found = next(filter(is_own, client.search_runs([run.experiment_id], f"tags.`memeray.key` = '{run.key}'")), None)
    if found is None:
        tags = {"memeray.key": run.key, "memeray.attempt": run.attempt} | {
            tag: own for tag, own in links.items() if own
        }
        found = client.create_run(run.experiment_id, run.started, tags=tags, run_name=run.name)
    run_id = found.info.run_id
    client.log_batch(run_id, params=[Param(*own) for own in run.params.items() if own[0] not in found.data.params])
    run.earlier_steps = {
        name: max(point.step for point in client.get_metric_history(run_id, name)) for name in found.data.metrics
    }
    run.id = run_id
