import re

import pytest

from memeray.config.loading import fields, load_settings
from memeray.errors import UserError
from tests.helpers import CHECKOUT, write_files


def test_default_recipe_is_demo_without_data_and_paper_with_it():
    assert load_settings().student.backbone == "demo"
    assert load_settings(data="memes").student.backbone == "dandelin/vilt-b32-mlm"
    assert load_settings(overrides=["dapt.data=tweets"]).student.backbone == "dandelin/vilt-b32-mlm"


def test_paper_recipe_is_the_paper():
    paper = load_settings("paper")
    assert (paper.teacher.members, paper.teacher.weights, paper.teacher.folds) == (("alignment", "text"), "equal", 1)
    assert (paper.student.head, paper.student.tuning, paper.student.short_side) == ("linear", "bitfit", None)
    assert (paper.student.peak_rate, paper.dapt.peak_rate, paper.dapt.mask_probability) == (1e-3, 5e-5, 0.15)
    assert load_settings("paper", overrides=["student.tuning=full"]).student.peak_rate == 2e-5


def test_overrides_are_read_by_the_type_of_their_setting():
    overrides = ["student.learning_rate=1e-4", "student.backbone=007", "teacher.members=[text, neighbours]"]
    settings = load_settings("siglip", overrides=[*overrides, "student.top_blocks=null"])
    assert (settings.student.learning_rate, settings.student.backbone) == (1e-4, "007")
    assert (settings.teacher.members, settings.student.top_blocks) == (("text", "neighbours"), None)
    assert load_settings(overrides=["report.slices=[]"]).report.slices == ()


def test_a_file_extends_a_recipe_and_overrides_win(tmp_path):
    files = {
        "base.yaml": "extends: siglip\nseed: 3\ndistill: {tau: 0.8}",
        "mine.yaml": "\ufeffextends: base.yaml\r\nstudent.learning_rate: 1e-4\r\nseed: 4\r\n",
    }
    settings = load_settings(str(write_files(tmp_path, files) / "mine.yaml"), overrides=["seed=5"])
    assert (settings.seed, settings.distill.tau, settings.student.learning_rate) == (5, 0.8, 1e-4)
    assert settings.teacher.folds == 5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("distil.tau=0.7", "nearest is distill.tau"),
        ("tau=0.7", "nearest is distill.tau"),
        ("student.epoch=3", "nearest is student.epochs"),
        ("distill.tau=1.5", "distill.tau cannot be '1.5'"),
        ("distill.temperature=nan", "distill.temperature cannot be"),
        ("student.head=wide", "'linear' or 'mlp'"),
        ("seed", "key=value"),
        ("dapt.data=tweets", "dual encoder has no DAPT"),
        ("dapt.patch_drop=0.5", "is for ViLT"),
        ("student.patch_drop=0.5 student.top_blocks=0", "top_blocks above 0"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_settings("siglip", overrides=override.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [("seed: 1", "extends"), ("extends: r.yaml", "extends itself"), ("a: [", "not valid YAML"), ("", "extends")],
)
def test_a_bad_recipe_file_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_settings(str(write_files(tmp_path, {"r.yaml": content}) / "r.yaml"))


def test_the_manual_lists_every_setting():
    manual = (CHECKOUT / "docs/settings.md").read_text()
    listed = set(re.findall(r"^\| `([\w.*]+)`", manual, re.MULTILINE))
    assert [key for key, _ in fields() if not {key, f"*.{key.rpartition('.')[2]}"} & listed] == []


@pytest.mark.parametrize("stage", ["dapt", "student"])
def test_patch_dropping_enters_a_key_only_when_it_is_on(stage):
    key = f"{stage}.patch_drop"
    assert key not in load_settings("paper").pick(stage)
    assert load_settings("paper", None, [f"{key}=0.5"]).pick(stage)[key] == 0.5
