import shlex

import pytest

from memeray.config.loading import command_line, load_settings
from memeray.config.spaces import Range, count_trials, load_space, space_names
from memeray.errors import UserError
from tests.helpers import CHECKOUT

SETTINGS = load_settings("siglip")


def space_from(folder, content, settings=SETTINGS):
    (folder / "space.yaml").write_text(content)
    return load_space(str(folder / "space.yaml"), settings)


def test_the_shipped_spaces_are_those_in_tune_spaces_and_suit_every_recipe():
    assert space_names() == sorted(file.stem for file in (CHECKOUT / "tune_spaces").iterdir())
    for recipe in ("paper", "siglip", "demo"):
        counts = [count_trials(load_space(name, load_settings(recipe)), None) for name in ("paper", "tau", "wide")]
        assert counts == [16, 6, 16]


def test_values_take_their_settings_types_whether_keys_are_dotted_or_nested(tmp_path):
    content = "student:\n  learning_rate: {low: 1e-4, high: 1e-2, log: yes}\ndistill.weight: {low: 1, high: 2}\n"
    space = space_from(tmp_path, content + "distill.ramp_epochs: ['1', 1, 2]")
    assert space["student.learning_rate"] == Range(1e-4, 1e-2, True) and space["distill.ramp_epochs"] == [1, 2]
    assert isinstance(space["distill.weight"].low, float)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names no setting"),
        ("distil.tau: [0.5]", "nearest is distill.tau"),
        ("distill.tau: [0.5, 7]", "distill.tau cannot be 7"),
        ("distill.tau: 0.5", "needs a list"),
        ("distill.tau: []", "needs a list"),
        ("distill.tau: {min: 0.5, max: 0.9}", "needs a list"),
        ("distill.tau: {low: 0.9, high: 0.5}", "two rising numbers"),
        ("student.head: {low: linear, high: mlp}", "two rising numbers"),
        ("distill.weight: {low: 0, high: 1, log: true}", "above 0"),
        ("teacher.folds: [1, 5]", "cannot be searched"),
        ("student.seed: [1, 5]", "cannot be searched"),
        ("distill.weight: [0]", "equals the control"),
    ],
)
def test_a_mistake_in_a_space_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        space_from(tmp_path, content)


@pytest.mark.parametrize("trials", [0, -1, 10**6])
def test_the_number_of_trials_has_limits(trials):
    with pytest.raises(UserError, match="--trials"):
        count_trials(load_space("paper", SETTINGS), trials)


def test_a_printed_command_gives_the_same_settings_whatever_its_words_hold():
    changes = [
        "teacher.members=[text]",
        "student.top_blocks=null",
        "distill.tau=0.123456789",
        "student.backbone=/a b;c",
    ]
    settings = load_settings("siglip", "/memes/$(it's)", changes)
    words = shlex.split(command_line("student", settings, "/a store"))
    assert words[:8] == ["memeray", "student", "--recipe", "siglip", "--data", "/memes/$(it's)", "--store", "/a store"]
    assert load_settings(words[3], words[5], words[8:]).model_dump() == settings.model_dump()
