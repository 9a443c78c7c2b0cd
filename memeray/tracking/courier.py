"""A thread that takes runs to MLflow, so that a slow or absent server never holds up the work."""

import threading
from contextlib import suppress
from dataclasses import replace
from json import JSONDecodeError
from typing import TYPE_CHECKING

from memeray.errors import Failure, check_format
from memeray.progress import say
from memeray.store.location import Location
from memeray.tracking.runs import Run, send

if TYPE_CHECKING:
    from mlflow import MlflowClient

FORMAT = 1

_SECONDS_BETWEEN_ROUNDS = 5
_SECONDS_AT_A_STAGES_END = 10
_NEVER_ACCEPTED = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")


class Courier:
    """What MLflow has not taken when a stage ends waits in the `outbox`, for this process or a later one."""

    def __init__(self, client: "MlflowClient", outbox: Location) -> None:
        self.client, self.outbox = client, outbox
        self.runs: list[Run] = []
        self.shelved: set[Run] = set()
        self.is_behind = False
        self.changed = threading.Condition()
        self.is_urged = False
        self.thread: threading.Thread | None = None
        for entry in sorted(outbox.files(), key=lambda entry: entry.name):
            with suppress(FileNotFoundError, JSONDecodeError):
                if entry.name.endswith(".json"):
                    stored = (outbox / entry.name).read_json()
                    check_format(stored.pop("format"), FORMAT, outbox / entry.name)
                    self.shelved.add(run := Run(**stored))
                    self.carry(run)

    def carry(self, run: Run) -> None:
        with self.changed:
            self.runs.append(run)
            self.is_urged = True
            self.changed.notify_all()
            if self.thread is None:
                self.thread = threading.Thread(target=self._make_rounds, daemon=True)
                self.thread.start()

    def settle(self, seconds: float | None = None) -> bool:
        """Waits until MLflow has everything. Unless given `seconds`, it does not wait for a server that is behind."""
        with self.changed:
            self.is_urged = True
            self.changed.notify_all()
            seconds = seconds or (0 if self.is_behind else _SECONDS_AT_A_STAGES_END)
            is_settled = self.changed.wait_for(lambda: all(run.is_sent for run in self.runs), seconds)
            self.is_behind = not is_settled
            for run in self.runs:
                if run.status != "RUNNING" and not run.is_sent:
                    self._shelve(run)
                elif run in self.shelved:
                    self._unshelve(run)
        return is_settled

    def _file(self, run: Run) -> Location:
        return self.outbox / f"{run.attempt}.json"

    def _shelve(self, run: Run) -> None:
        if run not in self.shelved:
            # A full disk can be why MLflow failed, and must not hide the stage's own error.
            with suppress(Failure):
                unsent = replace(run, tags=run.tags.copy(), points=run.points.copy())
                self._file(run).write_json({"format": FORMAT} | vars(unsent))
                self.shelved.add(run)

    def _unshelve(self, run: Run) -> None:
        self._file(run).delete()
        self.shelved.discard(run)

    def _make_rounds(self) -> None:
        has_warned = False
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.is_urged, _SECONDS_BETWEEN_ROUNDS)
                self.is_urged = False
                self.runs = [
                    run for run in self.runs if run.status == "RUNNING" or not run.is_sent or run in self.shelved
                ]
                if not self.runs:
                    self.thread = None
                    return
                unsent = [run for run in self.runs if not run.is_sent]
            try:
                for run in unsent:
                    self._deliver(run)
                self.is_behind = has_warned = False
            except Exception as error:  # Each of MLflow's stores and artifact clients raises its own.
                if not has_warned:
                    say(f"MLflow is not taking results ({type(error).__name__}). They will follow later.")
                self.is_behind = has_warned = True
            with self.changed:
                self.changed.notify_all()

    def _deliver(self, run: Run) -> None:
        try:
            send(self.client, run)
        except Exception as error:
            if (code := getattr(error, "error_code", None)) not in _NEVER_ACCEPTED:
                raise
            say(f"MLflow refused the run of {run.name} ({code}), perhaps as it was deleted. It is no longer tracked.")
            with self.changed:
                self.runs.remove(run)
                self._unshelve(run)
