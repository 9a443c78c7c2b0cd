"""The page in a real browser, with no network."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from memeray.config.loading import load_settings
from memeray.config.spaces import Range
from memeray.reports.sweep import Findings, sweep_files, trial_entry
from memeray.search.trials import Course, Trial
from memeray.search.verdict import verdict

MARKUP = '=<i id="injected">$only_$ text</i>'
LABELS = np.arange(100) % 2
LOGITS = np.column_stack([np.zeros(100), np.random.default_rng(0).normal(2 * LABELS - 1, 2)])
SPACE = {"distill.temperature": Range(1.0, 4.0, True), "student.backbone": [MARKUP, "other"]}


def trial(name, values, best, **fields):
    history = [{"loss": 0.7, "val_auroc": 0.5}, {"loss": 0.5, "val_auroc": best}]
    return Trial(name, values, Course(name, None, 0.3), **{"state": "finished", "history": history} | fields)


@pytest.fixture(scope="module")
def files():
    trials = [trial("control", {"distill.weight": 0.0}, 0.62)]
    for number in range(1, 7):
        values = {"distill.temperature": 1 + number / 2, "student.backbone": SPACE["student.backbone"][number % 2]}
        fields = {1: {"state": "stopped"}, 2: {"state": "failed", "history": [], "error": MARKUP}}.get(number, {})
        trials.append(trial(f"trial {number}", values, 0.6 + number / 50, **fields))
    control, best = (
        [
            trial(
                name, {"student.seed": seed}, 0.7, held_out=np.random.default_rng(seed).normal(skill * LABELS).tolist()
            )
            for seed in (1, 2, 3)
        ]
        for name, skill in (("control", 0.5), ("best", 2))
    )
    reruns = {"control": control, "winner": best, "undistilled": control, "distilled": best}
    result = {"command": f"memeray student '{MARKUP}'", "winner": "trial 6", "trials": list(map(trial_entry, trials))}
    findings = Findings(load_settings("demo"), MARKUP, SPACE, trials, reruns, LABELS, (LABELS, LOGITS))
    return sweep_files(findings, verdict(LABELS, trials, reruns) | result)


def test_the_page_opens_with_the_answer_and_the_command(open_page, files):
    page, gain = open_page(files), json.loads(files["report.json"])["gains"]["distillation"]
    answer = page.inner_text(".answer")
    assert answer.startswith("Distillation helped") and f"{gain['low']:+.3f} to {gain['high']:+.3f}" in answer
    assert page.inner_text("#command") == f"memeray student '{MARKUP}'"
    assert page.locator("#command").bounding_box()["y"] < page.locator("#trials").bounding_box()["y"] < 720
    names = page.locator("#trials .name").all_inner_texts()
    assert names == ["trial 6", "trial 5", "trial 4", "trial 3", "control", "trial 1", "trial 2"]
    assert f"failed: {MARKUP}" in page.inner_text("#trials") and page.locator("#reruns tr").count() == 7
    plots = {picture.get_attribute("alt") for picture in page.locator("img").all()}
    assert {"Learning curves", "Importance", *(f"Effect of {key}" for key in SPACE)} <= plots


def test_the_gate_tables_hold_the_share_of_rows_past_the_threshold(open_page, files):
    passed = np.abs(LOGITS[:, 1]) >= 2 * np.log(0.7 / 0.3)
    right = ((LOGITS[:, 1] > 0) == LABELS)[passed]
    page = open_page(files)
    for table, expected in (("coverage", passed.mean()), ("accuracy", right.mean())):
        assert page.locator(f"#{table} tr", has_text="T=2").locator("td").nth(2).inner_text() == f"{expected:.0%}"


def test_no_cell_beside_the_page_can_run_as_a_formula(files):
    trials = pd.read_csv(io.StringIO(files["trials.csv"]), index_col="name")
    assert trials.loc["trial 2", ["student.backbone", "error"]].tolist() == [f"'{MARKUP}"] * 2
    assert trials.at["trial 6", "val_auroc"] == pytest.approx(0.72)
    assert len(pd.read_csv(io.StringIO(files["curves.csv"]))) == 12
