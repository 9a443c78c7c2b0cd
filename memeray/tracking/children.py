"""A sweep's trials, each as a run under the sweep's own."""

from memeray.search.trials import Trial
from memeray.tracking.tracker import Run, Tracker

_STATUSES = {"running": "RUNNING", "finished": "FINISHED", "stopped": "FINISHED"}
_PARENT = "mlflow.parentRunId"


class Children:
    """A resumed sweep finds its runs again, and adds only what they lack."""

    def __init__(self, tracker: Tracker, parent: Run) -> None:
        self.tracker, self.parent = tracker, parent
        found = tracker.client.search_runs(
            [tracker.experiment_id], f"tags.`{_PARENT}` = '{parent.id}'", max_results=5000
        )
        self.runs = {run.data.tags["memeray.trial"]: Run(tracker.client, run.info.run_id) for run in found}
        self.epochs = {run.data.tags["memeray.trial"]: int(run.data.metrics.get("epochs", 0)) for run in found}
        self.open = {run.data.tags["memeray.trial"] for run in found if run.info.status == "RUNNING"}

    def show(self, trial: Trial) -> None:
        if trial.state == "waiting":
            return
        client, key = self.tracker.client, trial.name + "/" + trial.course.key
        if key not in self.runs:
            self.runs[key] = self.tracker.start(
                trial.name, {_PARENT: self.parent.id, "memeray.trial": key}, trial.values
            )
        run = self.runs[key]
        for epoch in range(self.epochs.get(key, 0), len(trial.history)):
            run.log(trial.history[epoch] | {"epochs": epoch + 1}, epoch + 1)
            self.epochs[key] = epoch + 1
        if trial.has_result:
            run.log({"best_val_auroc": trial.val_auroc})
        run.flush()
        for name, value in {"state": trial.state, "same_as": trial.same_as, "error": trial.error}.items():
            if value:
                client.set_tag(run.id, f"memeray.{name}", value)
        if trial.has_ended:
            client.set_terminated(run.id, _STATUSES.get(trial.state, "FAILED"))
            self.open.discard(key)
        elif key not in self.open:
            client.update_run(run.id, status="RUNNING")
            self.open.add(key)

    def close(self) -> None:
        for key in self.open:
            self.tracker.client.set_terminated(self.runs[key].id, "KILLED")
