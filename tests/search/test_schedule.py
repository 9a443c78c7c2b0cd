"""The schedule's decisions, on learning curves that are given."""

import pytest

from memeray.config.spaces import Range
from memeray.search.optimiser import importances
from memeray.search.schedule import Schedule
from memeray.search.trials import Course, Ledger
from memeray.store.artifacts import digest
from memeray.store.location import Location

SPACE = {"distill.tau": Range(0.5, 1.0), "distill.ramp_epochs": Range(0, 3)}
EPOCHS = 6


def course_of(values):
    """The gate is shut above 0.9."""
    if values.get("distill.weight") == 0 or values["distill.tau"] > 0.9:
        return Course(digest({key: value for key, value in values.items() if key.startswith("student.")}))
    return Course(digest(values), None, 0.5, values.get("distill.ramp_epochs", 0) + 1)


def schedule_in(folder, size=24, space=SPACE):
    return Schedule(
        space, size, 0, [1, 2], Ledger.open(Location(f"{folder}/ledger.json")), course_of, lambda trial: None
    )


def run(schedule, most_epochs=10**6, diverges=lambda values: False):
    """The best τ is 0.7. Returns each epoch that was trained, as a name and a number."""
    trained = []
    while trial := schedule.upcoming():
        schedule.start(trial)
        while not trial.has_ended:
            if len(trained) == most_epochs:
                return trained
            trained.append((trial.name, epoch := len(trial.history) + 1))
            quality = 0.8 - abs(trial.values["distill.tau"] - 0.7) if trial.course.coverage else 0.7
            history = [*trial.history, {"val_auroc": quality + epoch / 100}]
            outcome = {"history": history, "finished": epoch == EPOCHS, "seconds": 1}
            schedule.observe(trial, {"mistake": "It diverged."} if diverges(trial.values) else outcome)
    return trained


def test_the_search_finds_the_best_and_stops_no_trial_before_its_ramp_is_over(tmp_path):
    run(schedule := schedule_in(tmp_path))
    assert schedule.trials[0].name == "control" and len(schedule.trials) == 25
    assert schedule.winner.values["distill.tau"] == pytest.approx(0.7, abs=0.02)
    stopped = [trial for trial in schedule.trials if trial.state == "stopped"]
    assert len({len(trial.history) for trial in stopped}) > 1
    assert all(EPOCHS > len(trial.history) > trial.values["distill.ramp_epochs"] for trial in stopped)
    assert importances(SPACE, schedule.trials[1:])["distill.tau"] > 0.8


def test_a_shut_gate_takes_the_controls_result_and_no_training(tmp_path):
    schedule = schedule_in(tmp_path)
    trained = {name for name, _ in run(schedule)}
    shut = [trial for trial in schedule.trials[1:] if trial.values["distill.tau"] > 0.9]
    assert shut and not trained & {trial.name for trial in shut}
    assert all((trial.same_as, trial.history) == ("control", schedule.trials[0].history) for trial in shut)


@pytest.mark.parametrize("killed_after", [3, 40, 95])
def test_a_resumed_search_trains_what_an_unbroken_one_does_and_nothing_twice(tmp_path, killed_after):
    unbroken = run(schedule_in(tmp_path / "unbroken"))
    assert run(schedule_in(tmp_path), killed_after) + run(schedule_in(tmp_path)) == unbroken
    assert run(schedule_in(tmp_path)) == []


def test_more_trials_carry_on_from_fewer(tmp_path):
    run(schedule_in(tmp_path, size=5))
    searched = {name for name, _ in run(schedule_in(tmp_path, size=7)) if "seed" not in name}
    assert searched and searched <= {"trial 6", "trial 7"}


def test_a_failure_is_kept_while_a_crash_is_tried_again(tmp_path):
    schedule = schedule_in(tmp_path, size=8)
    schedule.crash(schedule.upcoming(), "The node was lost.")
    run(schedule, diverges=lambda values: values.get("distill.tau", 1) < 0.65)
    assert {"crashed", "failed", "finished"} <= {trial.state for trial in schedule.trials} and schedule.winner
    assert {name for name, _ in run(schedule_in(tmp_path, size=8))} == {"control"}


def test_a_grid_runs_each_point_once_to_its_end_and_is_judged_against_its_own_settings(tmp_path):
    space = {"distill.tau": [0.7, 0.65, 0.6, 0.55, 0.5], "student.learning_rate": [0.1, 0.2]}
    run(schedule := schedule_in(tmp_path, 10, space))
    assert len({digest(trial.values) for trial in schedule.trials}) == 11
    assert {trial.state for trial in schedule.trials} == {"finished"}
    assert schedule.arms()["undistilled"] == {"distill.tau": 0.7, "student.learning_rate": 0.1, "distill.weight": 0}
    assert [rerun.values["student.seed"] for rerun in schedule.ledger.reruns] == [1, 2] * 3
