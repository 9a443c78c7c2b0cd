"""A sweep's order of work: the control, the search, then reruns on fresh seeds."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from memeray.config.spaces import Space, grid_size
from memeray.errors import UserError
from memeray.search import optimiser
from memeray.search.trials import NO_DISTILLATION, Course, Ledger, State, Trial, Values


@dataclass
class Schedule:
    space: Space
    size: int
    """Trials to search, beside the control."""
    seed: int
    fresh_seeds: Sequence[int]
    ledger: Ledger
    course_of: Callable[[Values], Course]
    on_change: Callable[[Trial], None]
    """Called once the ledger has the change."""

    def __post_init__(self) -> None:
        self._courses: dict[str, Course] = {}
        for trial in self.trials:
            # Left by a sweep of fewer trials than the grid has points.
            if self.is_grid and trial.state == "stopped":
                trial.state = "waiting"

    @property
    def trials(self) -> list[Trial]:
        return self.ledger.trials[: self.size + 1]

    @property
    def is_grid(self) -> bool:
        """Its trials are never stopped early, since a sensitivity study needs every value's result."""
        return grid_size(self.space) == self.size

    @property
    def winner(self) -> Trial | None:
        """So far. A tie goes to the earlier trial, and so to the control."""
        finished = (trial for trial in self.trials if trial.state == "finished")
        return max(finished, key=lambda trial: trial.val_auroc, default=None)

    def arms(self) -> dict[str, Values]:
        """What is rerun. Arms of the same course share their reruns."""
        arms: dict[str, Values] = {"control": NO_DISTILLATION}
        if len(self.trials) <= self.size or not all(trial.has_ended for trial in self.trials):
            return arms
        if self.winner:
            arms["winner"] = self.winner.values
        if (best := max(self.trials, key=lambda trial: trial.distilled_auroc)).distilled_auroc:
            # Against the control alone, a better learning rate would pass for a gain from distillation.
            arms |= {"undistilled": best.values | NO_DISTILLATION, "distilled": best.values}
        return arms

    def reruns(self, arm: str, values: Values) -> list[Trial]:
        found = []
        for seed in self.fresh_seeds:
            own = values | {"student.seed": seed}
            # Tune asks many times a second while a worker is free.
            course = self._courses[repr(own)] = self._courses.get(repr(own)) or self.course_of(own)
            if not (rerun := next((old for old in self.ledger.reruns if old.course.key == course.key), None)):
                self.ledger.reruns.append(rerun := Trial(f"{arm}, seed {seed}", own, course))
            found.append(rerun)
        return found

    def upcoming(self) -> Trial | None:
        """The next trial to start. None while the rest must wait for results, and at the end."""
        return next((trial for trial in self._wanted() if trial.state == "waiting" and not trial.same_as), None)

    def start(self, trial: Trial) -> None:
        self._record(trial, "running")

    def observe(self, trial: Trial, outcome: dict[str, Any]) -> bool:
        """Takes what an epoch gave, and says whether the trial goes on."""
        if "mistake" in outcome:
            self._record(trial, "failed", outcome["mistake"])
            return False
        trial.history, trial.held_out = outcome["history"], outcome.get("held_out")
        trial.seconds += outcome["seconds"]
        may_stop = not self.is_grid and any(trial is searched for searched in self.trials[1:])
        if outcome["finished"]:
            self._record(trial, "finished")
        else:
            self._record(trial, "stopped" if may_stop and optimiser.should_stop(trial, self.trials) else "running")
        return not trial.has_ended

    def crash(self, trial: Trial, cause: str) -> None:
        self._record(trial, "crashed", cause)

    def _wanted(self) -> Iterator[Trial]:
        yield from self.trials
        while len(self.trials) <= self.size:
            yield self._new_trial()
        for arm, values in self.arms().items():
            yield from self.reruns(arm, values)

    def _new_trial(self) -> Trial:
        earlier = self.ledger.trials
        if not earlier:
            name, values = "control", NO_DISTILLATION
        else:
            name, values = f"trial {len(earlier)}", self._untried_values(earlier[1:])
        try:
            trial = Trial(name, values, self.course_of(values))
        except UserError as error:
            trial = Trial(name, values, Course(name), "failed", error=str(error), ended_at=time.time())
        if twin := next((other for other in earlier if other.course.key == trial.course.key), None):
            _follow(trial, twin)
        earlier.append(trial)
        self.ledger.save()
        self.on_change(trial)
        return trial

    def _untried_values(self, searched: list[Trial]) -> Values:
        tried = [trial.values for trial in searched]
        if not self.is_grid and (values := optimiser.suggest(self.space, searched, self.seed)) not in tried:
            return values
        if grid_size(self.space) == float("inf"):
            return values
        points = (optimiser.grid_point(self.space, number) for number in range(len(tried) + 1))
        return next(point for point in points if point not in tried)

    def _record(self, trial: Trial, state: State, error: str | None = None) -> None:
        trial.state, trial.error = state, error
        trial.ended_at = time.time() if trial.has_ended else None
        twins = [other for other in self.ledger.trials if other.same_as == trial.name]
        for twin in twins:
            _follow(twin, trial)
        self.ledger.save()
        for own in (trial, *twins):
            self.on_change(own)


def _follow(trial: Trial, twin: Trial) -> None:
    trial.same_as, trial.state, trial.history, trial.error = twin.name, twin.state, twin.history, twin.error
    trial.ended_at = time.time() if twin.has_ended else None
