"""What the stages of one command share, and the one way in which each makes its artifact."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from memeray.config.settings import ROLE_KEYS, Cluster, Precision, Settings
from memeray.progress import Report, Update, say, show_progress
from memeray.runtime.batch import Work, map_shards
from memeray.stages.sharing import require_shared, require_shared_store
from memeray.store.artifacts import Artifact, Spec, Store
from memeray.store.finished import FinishedShards
from memeray.store.location import Location
from memeray.tracking.runs import Run
from memeray.tracking.tracker import Tracker

if TYPE_CHECKING:
    from memeray.training.loop import Worksite

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass
class Job:
    """One attempt at an artifact."""

    folder: Location
    checkpoint: Location
    cluster: Cluster
    report: Report
    run: Run
    measurements: dict[str, float] = field(default_factory=dict)

    def write_report(self, files: dict[str, str]) -> None:
        """To the store, and to MLflow."""
        for name, content in files.items():
            (self.folder / name).write_bytes(content.encode())
        self.run.attach(self.folder)

    def map(
        self, work: Work, rows_by_shard: dict[str, int], file_of: Callable[[str], str] | None = None
    ) -> dict[str, Any]:
        """Each shard's result, in the order of `rows_by_shard`. `file_of` names what a shard writes in the folder."""
        finished = FinishedShards(self.checkpoint.parent / "finished", self.folder, file_of)
        results = finished.adopt(rows_by_shard)
        if results:
            say(f"{len(results):,} of {len(rows_by_shard):,} shards are kept from an earlier attempt.")
        left = {shard: rows for shard, rows in rows_by_shard.items() if shard not in results}
        done, total, started = 0, sum(left.values()), time.monotonic()

        def take(shard: str, result: Any, memory: dict[str, float]) -> None:
            nonlocal done
            finished.add(shard, result)
            results[shard] = result
            done += left[shard]
            self.measurements |= {name: max(peak, self.measurements.get(name, 0)) for name, peak in memory.items()}
            self.report(Update(done, total))

        if left:
            map_shards(work, list(left), self.cluster, take)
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
        self.answers_by_data: dict[Any, dict[Any, Any]] = {}
        self.used: dict[str, Artifact] = {}
        self.said: set[str] = set()
        self.is_checked = False

    def say_once(self, line: str) -> None:
        """However many variants of the settings a command runs."""
        if line not in self.said:
            self.said.add(line)
            say(line)

    def under(self, settings: Settings) -> "Pipeline":
        other = Pipeline(settings, self.store)
        other.used, other.said, other.answers_by_data = self.used, self.said, self.answers_by_data
        if settings.name == self.settings.name:
            other.tracker = self.tracker
        return other

    def make(
        self, spec: Spec, build: Callable[[Job], dict[str, Any]], upstream: Sequence[Artifact] = (), run_key: str = ""
    ) -> Artifact:
        """The artifact for `spec`: the stored one, or what `build` writes and returns."""
        if found := self.store.find(spec):
            if spec.key not in self.used:
                say(f"{spec.stage}: already in the store")
            self.used[spec.key] = found
            return found
        self._check_sharing()
        started = time.monotonic()
        with self.tracker.run(spec, upstream, run_key) as run, show_progress(spec.stage) as show:

            def report(update: Update) -> None:
                show(update)
                run.log(update.metrics, update.done if update.step is None else update.step)

            job = Job(self.store.draft(spec), self.store.checkpoint(spec), self.settings.cluster, report, run)
            try:
                result = build(job) | job.measurements | {"seconds": time.monotonic() - started}
            except Exception:
                # A job that publishes first removes this one's files.
                if not (found := self.store.find(spec)):
                    raise
                result = found.result
            if not run.id:
                self.tracker.courier.settle()
            artifact = self.used[spec.key] = self.store.publish(spec, job.folder, result, run.id)
            run.log({name: value for name, value in artifact.result.items() if name != "summary"})
            run.tags["memeray.uri"] = str(artifact.folder)
        say(f"{spec.stage}: done in {time.monotonic() - started:.0f} s")
        return artifact

    def _check_sharing(self) -> None:
        if not self.is_checked:
            require_shared_store(self.store, self.tracker)
            named = [Location.parse(name) for name in self.settings.named() if name != "demo"]
            require_shared([location for location in named if location.is_folder() or location.is_file()])
            self.is_checked = True


Stage = Callable[Concatenate[Pipeline, Arguments], Result]


def once(stage: Stage[Arguments, Result]) -> Stage[Arguments, Result]:
    """Stages ask for what they need. This answers a repeated request without fingerprinting its inputs again."""
    return _remembering(stage, lambda pipeline: pipeline.answers)


def once_for_the_data(stage: Stage[Arguments, Result]) -> Stage[Arguments, Result]:
    """The same for all variants of the settings that read the data alike, where no other setting matters."""

    def answers(pipeline: Pipeline) -> dict[Any, Any]:
        reading = pipeline.settings.data.model_dump_json(exclude={key.removeprefix("data.") for key in ROLE_KEYS})
        return pipeline.answers_by_data.setdefault(reading, {})

    return _remembering(stage, answers)


def _remembering(
    stage: Stage[Arguments, Result], memory: Callable[[Pipeline], dict[Any, Any]]
) -> Stage[Arguments, Result]:
    @wraps(stage)
    def remembered(pipeline: Pipeline, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        request, answers = (stage, args, tuple(kwargs.items())), memory(pipeline)
        if request not in answers:
            answers[request] = stage(pipeline, *args, **kwargs)
        return answers[request]

    return remembered
