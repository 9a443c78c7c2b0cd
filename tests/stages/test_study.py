"""The pool, imported labels, transfer, the ablation, the matrix and calibration, on a small text model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import memeray
from memeray.config.loading import load_data, load_settings
from memeray.errors import UserError
from memeray.inference.saved import SavedModel
from memeray.stages import commands
from memeray.stages.pipeline import Pipeline
from memeray.stages.rows import held_out_rows, labelled_rows, pool_rows, task_rows
from memeray.stages.student_plan import plan_student
from memeray.store.artifacts import Store
from memeray.store.location import Location
from tests.helpers import posts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The pool has the task's ids, copies of all its rows, and labels that are never read."""
    folder = tmp_path_factory.mktemp("study")
    task = posts(400, 0, ("red", "green"))
    task.to_csv(folder / "task.csv")
    pd.concat([posts(300, 1, ("red", "green")), task]).assign(label="?!").to_csv(folder / "pool.csv", index=False)
    posts(300, 2, ("red", "green", "green", "green")).to_csv(folder / "other.csv")
    return folder


@pytest.fixture(scope="module")
def pipeline(folder, bert_folder, embedded_ray):
    small = [f"student.backbone={bert_folder}", f"teacher.text_encoder={bert_folder}", "student.top_blocks=null"]
    small += ["teacher.folds=2", "teacher.learning_rate=0.01", "student.epochs=2", "precision=float32"]
    small += ["data.positive=red", "data.holdout=0.2", "distill.tau=0.55", f"distill.unlabelled={folder}/pool.csv"]

    def pipeline(*settings, data="task.csv"):
        return Pipeline(
            load_settings("text", f"{folder}/{data}", [*small, *settings]), Store(Location(f"{folder}/store"))
        )

    return pipeline


@pytest.fixture(scope="module")
def student(pipeline):
    return commands.student(pipeline())


def test_the_pool_holds_no_copy_of_a_task_row_and_the_gate_picks_from_it(pipeline, student):
    own = pipeline()
    pool, plan = pool_rows(own), plan_student(own)
    assert 250 < len(pool) <= 300 and not pool["fingerprint"].isin(task_rows(own)["fingerprint"]).any()
    tokens = [example["tokens"].tobytes() for example in next(plan.examples([np.arange(len(plan.rows))]))]
    assert plan.rows.assign(tokens=tokens).groupby("tokens")["fingerprint"].nunique().max() == 1
    trained = plan.rows["role"].iloc[plan.training_rows].value_counts()
    margins = np.abs(np.diff(plan.teacher_logits[plan.rows["role"] == "pool"]))
    assert 0 < trained["pool"] == (margins >= 2 * np.log(0.55 / 0.45)).sum() < len(pool) and "val" not in trained
    assert SavedModel.open(Location(student["model"])).seen()["role"].value_counts()["pool"] == len(pool)


def test_rows_whose_labels_a_study_hides_are_the_pool(pipeline, folder):
    whole, own = pipeline(), pipeline("data.label_share=0.25", f"distill.unlabelled={folder}/task.csv")
    hidden = set(labelled_rows(whole)["fingerprint"]) - set(labelled_rows(own)["fingerprint"])
    assert len(hidden) > 200 and set(pool_rows(own)["fingerprint"]) == hidden


def test_an_export_imports_as_the_same_teacher_and_a_weak_or_reversed_one_is_named(pipeline, student, tmp_path, capsys):
    export = shutil.copytree(commands.soft_labels(pipeline())["export"], tmp_path / "labels")
    imported = pipeline(f"teacher.soft_labels={export}", "teacher.text_encoder=not/there")
    plans = plan_student(imported), plan_student(pipeline())
    np.testing.assert_array_equal(plans[0].teacher_logits, plans[1].teacher_logits)
    assert set(commands.soft_labels(imported)["coverage"]) == {"train", "unlabelled"}

    def plan_with(logit_of):
        # The wrong labels keep the probe from being perfect.
        own = pipeline(f"teacher.soft_labels={tmp_path}/own.jsonl", "distill.unlabelled=null", "data.label_noise=0.1")
        rows = labelled_rows(own)
        lines = (json.dumps({"id": row.id, "logits": logit_of(row)}) for row in rows.itertuples())
        (tmp_path / "own.jsonl").write_text("\n".join(lines))
        capsys.readouterr()
        plan_student(own)
        return capsys.readouterr().err

    assert "is better than a probe" in plan_with(lambda row: 4 * row.label - 2)
    assert "is no better than a probe" in plan_with(lambda row: row.label + 3 * np.sin(row.Index))
    with pytest.raises(UserError, match="worse than chance"):
        plan_with(lambda row: 2 - 4 * row.label)
    with pytest.raises(UserError, match="look like probabilities"):
        plan_with(lambda row: 0.1 + 0.8 * row.label)
    with pytest.raises(UserError, match="look like probabilities"):
        plan_with(lambda row: np.log(0.1 + 0.8 * row.label))


def test_a_student_starts_from_another_ones_backbone_and_inherits_what_it_has_seen(pipeline, student):
    own = pipeline(f"student.start_from={student['registered']}", "distill.weight=0", data="other.csv")
    earlier, plan = SavedModel.open(Location(student["model"])), plan_student(own)
    delta, loaded = safetensors.torch.load_file(f"{student['model']}/delta.safetensors"), plan.load_backbone()
    assert all(torch.equal(loaded.get_parameter(name), tensor) for name, tensor in delta.items())
    assert not held_out_rows(own)["fingerprint"].isin(earlier.seen()["fingerprint"]).any()
    assert len(held_out_rows(own)) < (task_rows(own)["role"] == "held_out").sum()
    assert not plan.rows.loc[plan.rows["role"] == "val", "fingerprint"].isin(earlier.fitted_on()).any()


def test_an_ablation_trains_the_students_that_the_command_would_and_none_twice(pipeline, student, capsys, open_page):
    found = commands.ablate(pipeline("ablate.seeds=2", "ablate.arms=[full,pool]", "ablate.full_learning_rate=1e-3"))
    rows, folder = {row["arm"]: row for row in found["table"]}, Path(found["report"]).parent
    assert list(rows) == ["probe", "teacher", "full", "pool"] and rows["full"]["auroc"]["mean"] > 0.9
    assert (
        rows["full"]["trainable_parameters"] == rows["full"]["total_parameters"] > 9 * student["trainable_parameters"]
    )
    assert rows["pool"]["peak_memory_mb"] > 100 and rows["pool"]["seconds"] > 0
    runs = pd.read_csv(folder / "runs.csv").set_index(["arm", "seed"])
    assert runs.loc[("pool", 0), "val_auroc"] == pytest.approx(student["metrics"]["val"]["auroc"], abs=5e-3)
    curves = pd.read_csv(folder / "curves.csv")
    assert len(curves) == 8 and curves["loss"].is_unique
    page = open_page({"report.html": (folder / "report.html").read_text()})
    assert f"{rows['pool']['auroc']['mean']:.3f}" in page.locator("#arms tr").last.inner_text()
    assert "unlabelled" in page.locator("#coverage").inner_text()

    capsys.readouterr()
    assert commands.ablate(pipeline("ablate.seeds=2", "ablate.arms=[pool]"))["table"][-1] == rows["pool"]
    assert "students to train" not in capsys.readouterr().err


def test_calibration_changes_only_the_probabilities_and_the_matrix_leaves_its_rows_out(
    pipeline, student, folder, open_page
):
    other = pd.read_csv(folder / "other.csv").assign(split=["train", "train", "test"] * 100)
    other.to_csv(folder / "platform.csv", index=False)
    found = commands.calibrate(pipeline(data="platform.csv"), student["model"], max_false_positive_rate=0.05)
    assert found["registered"] == "models:/memeray-text-calibrated/1" and 150 < found["rows"] <= 200
    assert found["rates"]["false_positive_rate"]["value"] <= 0.05
    memes = [memeray.Meme(caption=text) for text in other["text"]]
    old, new = (pd.DataFrame(memeray.load(own["model"]).predict(memes)) for own in (student, found))
    assert old["probability"].corr(new["probability"], "spearman") == pytest.approx(1)
    assert ((new["probability"] >= found["threshold"]) == (new["label"] == "red")).all()
    assert "fitted again on" in (Path(found["model"]) / "README.md").read_text()

    (folder / "platform.yaml").write_text(f"extends: text\ndata: {{source: {folder}/platform.csv, positive: red}}")
    matrix = commands.matrix(
        pipeline(), [student["model"], found["registered"]], [load_data(f"{folder}/platform.yaml")]
    )
    cells = pd.DataFrame(matrix["cells"]).groupby("data", sort=False)
    assert cells["is_its_own"].sum().tolist() == [1, 1] and (cells[["rows", "auroc"]].nunique() == 1).all(axis=None)
    assert 50 < cells["rows"].first().iloc[1] <= 100
    assert open_page({"report.html": Path(matrix["report"]).read_text()}).locator("#matrix b").count() == 4
    with pytest.raises(UserError, match="does not exist"):
        commands.matrix(pipeline(), [student["model"]], [load_data(f"{folder}/gone.csv")])
