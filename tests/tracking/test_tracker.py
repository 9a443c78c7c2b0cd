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
    with pytest.raises(KeyboardInterrupt), tracker.run(SPEC, {}) as first:
        first.log({"loss": 2.0}, step=1)
        raise KeyboardInterrupt
    assert tracker.client.get_run(first.id).info.status == "KILLED"
    with tracker.run(SPEC, {}) as second:
        second.log({"loss": 2.0}, step=1)
        second.log({"loss": 1.0}, step=2)
    (run,) = tracker.client.search_runs([tracker.experiment_id])
    assert (run.info.status, run.data.params) == ("FINISHED", {"distill.tau": "0.7", "data.source": "memes"})
    points = {(point.step, point.value) for point in tracker.client.get_metric_history(first.id, "loss")}
    assert points == {(1, 2.0), (2, 1.0)}
