"""What the stages of one command share, and the one way in which each makes its artifact."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from memeray.config.settings import Cluster, Precision, Settings
from memeray.progress import Report, Update, say, show_progress
from memeray.runtime.batch import Work, map_shards
from memeray.runtime.cluster import Resources, find_resources
from memeray.store.artifacts import Artifact, Spec, Store
from memeray.store.location import Location
from memeray.tracking.tracker import Run, Tracker

if TYPE_CHECKING:
    from memeray.training.loop import Worksite

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass
class Job:
    """One attempt at an artifact."""

    folder: Location
    checkpoint: Location
    report: Report
    run: Run
    measurements: dict[str, float] = field(default_factory=dict)

    def map(
        self, make_work: Callable[[], Work], rows_by_shard: dict[str, int], pool: Resources | None = None
    ) -> dict[str, Any]:
        """Each shard's result, in the order of `rows_by_shard`."""
        results, done, total, started = {}, 0, sum(rows_by_shard.values()), time.monotonic()
        for shard, result, memory in map_shards(make_work, list(rows_by_shard), pool):
            results[shard] = result
            done += rows_by_shard[shard]
            self.measurements |= {name: max(peak, self.measurements.get(name, 0)) for name, peak in memory.items()}
            self.report(Update(done, total))
        self.measurements["rows_per_second"] = total / (time.monotonic() - started)
        return {shard: results[shard] for shard in rows_by_shard}


def worksite(precision: Precision, cluster: Cluster, checkpoint: Location, report: Report) -> "Worksite":
    """Called in the worker: an autoscaling cluster's driver cannot know the device."""
    from memeray.models.compute import Compute
    from memeray.training.loop import Worksite

    return Worksite(Compute.find(precision), cluster.micro_batch, checkpoint, cluster.checkpoint_seconds, report)


class Pipeline:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.tracker = Tracker(store.root, settings.name)
        self.answers: dict[Any, Any] = {}
        self.announced: set[str] = set()

    def under(self, settings: Settings) -> "Pipeline":
        other = Pipeline(settings, self.store)
        other.announced = self.announced
        return other

    @cached_property
    def resources(self) -> Resources:
        return find_resources(self.settings.cluster)

    def make(self, spec: Spec, build: Callable[[Job], dict[str, Any]], upstream: Sequence[Artifact] = ()) -> Artifact:
        """The artifact for `spec`: the stored one, or what `build` writes and returns."""
        is_news = spec.key not in self.announced
        self.announced.add(spec.key)
        if found := self.store.find(spec):
            if is_news:
                say(f"{spec.stage}: already in the store")
            return found
        started = time.monotonic()
        upstream_runs = {artifact.spec.stage: artifact.run_id for artifact in upstream}
        with self.tracker.run(spec, upstream_runs) as run, show_progress(spec.stage) as show:

            def report(update: Update) -> None:
                show(update)
                run.log(update.metrics, update.done if update.step is None else update.step)

            job = Job(self.store.draft(spec), self.store.checkpoint(spec), report, run)
            result = build(job) | job.measurements | {"seconds": time.monotonic() - started}
            artifact = self.store.publish(spec, job.folder, result, run.id)
            run.log(result)
            self.tracker.client.set_tag(run.id, "memeray.uri", str(artifact.folder))
        say(f"{spec.stage}: done in {result['seconds']:.0f} s")
        return artifact


def once(
    stage: Callable[Concatenate[Pipeline, Arguments], Result],
) -> Callable[Concatenate[Pipeline, Arguments], Result]:
    """Stages ask for what they need. This answers a repeated request without fingerprinting its inputs again."""

    @wraps(stage)
    def remembered(pipeline: Pipeline, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        request = (stage, args, tuple(kwargs.items()))
        if request not in pipeline.answers:
            pipeline.answers[request] = stage(pipeline, *args, **kwargs)
        return pipeline.answers[request]

    return remembered
