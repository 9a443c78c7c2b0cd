"""A sweep's trials, each as a run under the sweep's own."""

from memeray.search.trials import Trial
from memeray.store.artifacts import digest
from memeray.tracking.runs import PARENT, Run
from memeray.tracking.tracker import Tracker


class Children:
    def __init__(self, tracker: Tracker, parent: Run) -> None:
        self.tracker, self.parent = tracker, parent
        self.runs: dict[str, Run] = {}
        self.epochs: dict[str, int] = {}

    def show(self, trial: Trial) -> None:
        key = digest([self.parent.key, trial.name, trial.course.key])
        if trial.state == "waiting" or (key in self.runs and self.runs[key].status != "RUNNING"):
            return
        if key not in self.runs:
            self.runs[key] = self.tracker.start(
                key, trial.name, trial.values, {PARENT: (self.parent.key, self.parent.id)}
            )
        run = self.runs[key]
        for number, epoch in list(enumerate(trial.history, start=1))[self.epochs.get(key, 0) :]:
            run.log(epoch, number)
            self.epochs[key] = number
        if trial.has_result:
            run.log({"best_val_auroc": trial.val_auroc})
        notes = {"state": trial.state, "same_as": trial.same_as, "error": trial.error}
        run.tags.update({f"memeray.{name}": note for name, note in notes.items() if note})
        if trial.has_ended:
            run.end("FINISHED" if trial.has_result else "FAILED")

    def close(self) -> None:
        for run in self.runs.values():
            run.end("KILLED")
