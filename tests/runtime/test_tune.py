import os

from memeray.runtime.planning import Resources
from memeray.search.schedule import Schedule
from memeray.search.trials import Course, Ledger
from memeray.store.artifacts import digest
from memeray.store.location import Location


def run(folder, work, taus, resources, parallel):
    from memeray.runtime.tune import run_trials

    def course_of(values):
        return Course(digest(values))

    ledger = Ledger(Location(f"{folder}/ledger.json"))
    schedule = Schedule({"distill.tau": taus}, len(taus), 0, [], ledger, course_of, lambda trial: None)
    run_trials(schedule, lambda trial: trial.values.get("distill.tau"), work, resources, parallel)
    return schedule.trials


def test_two_workers_serve_every_trial_and_one_that_fails_alone_holds_up_nobody(embedded_ray, tmp_path):
    def work(tau, epochs):
        import torch

        from memeray.training import workers

        if tau == 0.9 and workers.rank() == 1:
            raise MemoryError("Out of memory")
        pids = workers.sum_over_workers(torch.eye(2)[workers.rank()] * os.getpid()).tolist()
        return {"history": [{"val_auroc": 0.5, "pids": pids}] * epochs, "finished": epochs == 2, "seconds": 0}

    *others, crashed = run(tmp_path, work, [0.5, 0.6, 0.7, 0.9], Resources(2, 1, 0), 1)
    assert [(trial.state, len(trial.history)) for trial in others] == [("finished", 2)] * 4
    assert len({pid for trial in others for pid in trial.history[-1]["pids"]}) == 2
    assert (crashed.state, crashed.error) == ("crashed", "MemoryError: Out of memory")
