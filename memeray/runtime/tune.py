"""A schedule's trials on Ray Tune, an epoch at a step, on actors that may pass from one trial to the next.

Import this after `connect`.
"""

import io
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from ray import tune
from ray.exceptions import OutOfMemoryError
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from memeray.errors import Failure, UserError
from memeray.progress import say
from memeray.runtime.crew import Crew, Work
from memeray.runtime.planning import Resources
from memeray.runtime.room import require_possible, waiting_for
from memeray.search.trials import Agenda, Trial

_RETRIES = 2
_SECONDS_BEFORE_A_NOTICE = 60
# The schedule keeps the ledger and says what happens, so Tune's own files, output and Ctrl-C handling are off.
_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


class _Epochs(tune.Trainable):
    def setup(self, config: dict[str, Any], work: Work, resources: Resources) -> None:  # type: ignore[override]
        self.crew = Crew(work, resources)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.order, self.epochs = new_config["order"], 0
        return True

    def step(self) -> dict[str, Any]:
        outcome = self.crew(self.order, self.epochs + 1)
        self.epochs = len(outcome.get("history", ()))
        # Tune flattens a result's dictionaries, but not its lists.
        return {"outcome": [outcome]}


class _Source(Searcher):
    def __init__(self, schedule: Agenda, order_for: Callable[[Trial], Any], parallel: int) -> None:
        super().__init__()
        self.schedule, self.order_for, self.parallel = schedule, order_for, parallel
        self.running: dict[str, Trial] = {}

    def suggest(self, trial_id: str) -> Any:
        if len(self.running) >= self.parallel:
            return None
        if not (trial := self.schedule.upcoming()):
            return None if self.running else Searcher.FINISHED
        self.running[trial_id] = trial
        self.schedule.start(trial)
        return {"order": self.order_for(trial)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not error:
            del self.running[trial_id]

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """Tune's own state is never restored."""


class _Judge(FIFOScheduler):
    def __init__(self, source: _Source) -> None:
        super().__init__()
        self.source = source

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        goes_on = self.source.schedule.observe(self.source.running[trial.trial_id], *result["outcome"])
        return self.CONTINUE if goes_on else self.STOP


class _Watch(tune.Callback):
    def __init__(self, source: _Source, resources: Resources) -> None:
        self.source, self.resources, self.last_sign = source, resources, time.monotonic()

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """Called once the retries are spent."""
        cause = Path(trial.error_file).read_text().strip().splitlines()[-1]
        self.source.schedule.crash(self.source.running.pop(trial.trial_id), cause)

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        """Tune would wait in silence for nodes that are taken or gone."""
        if any(trial.status == "RUNNING" for trial in trials):
            self.last_sign = time.monotonic()
        elif time.monotonic() - self.last_sign > _SECONDS_BEFORE_A_NOTICE:
            require_possible(self.resources)
            say(waiting_for(self.resources))
            self.last_sign = time.monotonic()


@contextmanager
def _unwrapped() -> Iterator[None]:
    """Tune raises its own errors in place of the schedule's, and stops altogether when Ray's memory monitor strikes."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, UserError | Failure | OutOfMemoryError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, OutOfMemoryError):
            raise Failure("A node ran out of memory. Lower cluster.parallel_trials or cluster.micro_batch.") from None
        raise cause or error from None


def run_trials(
    schedule: Agenda,
    order_for: Callable[[Trial], Any],
    work: Work,
    resources: Resources,
    parallel: int,
    reuses_actors: bool = True,
) -> None:
    """`work(order, epochs)` trains until that many epochs are done, from the trial's own checkpoint."""
    os.environ.update(_ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(parallel)})
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    source = _Source(schedule, order_for, parallel)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()), _unwrapped():
        # `Tuner` would pickle the searcher, and with it the tracker's connection.
        tune.run(
            tune.with_parameters(_Epochs, work=work, resources=resources),
            resources_per_trial=tune.PlacementGroupFactory(resources.bundles),
            search_alg=source,
            scheduler=_Judge(source),
            callbacks=[_Watch(source, resources)],
            num_samples=-1,
            reuse_actors=reuses_actors,
            max_failures=_RETRIES,
            raise_on_failed_trial=False,
            storage_path=scratch,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
