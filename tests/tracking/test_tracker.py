import subprocess
import sys

import pytest

from memeray.store.artifacts import Spec
from memeray.store.location import Location
from memeray.tracking.tracker import Tracker

SPEC = Spec("student", 1, {"distill.tau": 0.7}, names={"data.source": "memes"})


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    """On a database that two processes raced to create."""
    store = tmp_path_factory.mktemp("a store")
    script = f"from memeray.tracking.tracker import *; print(Tracker(Location({str(store)!r}), 'memes').experiment_id)"
    racers = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    tracker = Tracker(Location(str(store)), "memes")
    assert [racer.communicate()[0].strip() for racer in racers] == [tracker.experiment_id] * 2
    return tracker


def test_a_resumed_stage_carries_on_its_run(tracker):
    with pytest.raises(KeyboardInterrupt), tracker.run(SPEC) as first:
        first.log({"loss": 2.0}, step=1)
        raise KeyboardInterrupt
    assert tracker.client.get_run(first.id).info.status == "KILLED"
    with tracker.run(SPEC) as second:
        second.log({"loss": 2.0}, step=1)
        second.log({"loss": 1.0}, step=2)
    (run,) = tracker.client.search_runs([tracker.experiment_id])
    assert (run.info.status, run.data.params) == ("FINISHED", {"distill.tau": "0.7", "data.source": "memes"})
    points = [(point.step, point.value) for point in tracker.client.get_metric_history(first.id, "loss")]
    assert sorted(points) == [(1, 2.0), (2, 1.0)]


def test_a_run_deleted_in_mlflow_does_not_stop_its_stage_or_the_next(tracker, capsys):
    with tracker.run(Spec("dapt", 1)) as deleted:
        tracker.courier.settle()
        tracker.client.delete_run(deleted.id)
        deleted.log({"loss": 1.0})
    with tracker.run(Spec("dapt", 2)) as following:
        following.log({"loss": 3.0})
    assert tracker.client.get_run(following.id).data.metrics == {"loss": 3.0}
    assert "no longer tracked" in capsys.readouterr().err and not any(tracker.outbox.files())


def test_a_job_that_fails_leaves_finished_the_run_that_it_shared(tracker):
    with pytest.raises(KeyboardInterrupt), tracker.run(Spec("teacher", 1)) as failing:
        tracker.courier.settle()
        tracker.client.set_terminated(failing.id, "FINISHED")
        raise KeyboardInterrupt
    assert tracker.client.get_run(failing.id).info.status == "FINISHED" and failing.is_sent


@pytest.mark.parametrize(
    "uri", ["https://hunter2@host/a", "postgresql://me:hun@ter2@host/a", "mysql://host/a?pw=hunter2"]
)
def test_no_secret_in_the_address_is_shown(monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    shown = Tracker(Location("/store"), "memes").ui
    assert "host/a" in shown and "hun" not in shown and "ter2" not in shown
