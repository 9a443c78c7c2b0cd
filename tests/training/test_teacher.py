import numpy as np
import pytest
import torch

from memeray.config import settings
from memeray.data.roles import NO_FOLD, assign_folds
from memeray.models import neighbours
from memeray.models.neighbours import Bank, vote
from memeray.models.teacher import Teacher
from memeray.store.location import Location
from memeray.training.classifier import Task
from memeray.training.objectives import Classification
from memeray.training.teacher import fit_member_weights, fit_teacher
from tests.helpers import labelled_rows, memory_feed

CPU = torch.device("cpu")
ALL_MEMBERS = ("alignment", "text", "neighbours", "contrastive")


def random_task(count=200, validation=40):
    """Labels that nothing predicts: a member that does well on a row has seen its label."""
    generator = np.random.default_rng(0)
    examples = [{"image": pair[0], "text": pair[1]} for pair in generator.normal(size=(count, 2, 64)).astype("float32")]
    return Task(labelled_rows(generator.integers(2, size=count), validation), memory_feed(examples), 2), examples


def folds_of(task, count):
    return assign_folds(task.rows["fingerprint"], (task.rows["role"] == "train").to_numpy(), count)


def test_with_folds_no_member_scores_a_row_that_it_was_fitted_on(monkeypatch):
    task, examples = random_task()
    fitted_on, forward = {}, Classification.forward

    def noting(objective, batch):
        fitted_on.setdefault(objective.model, set()).update(batch.rows.tolist())
        return forward(objective, batch)

    monkeypatch.setattr(Classification, "forward", noting)
    teacher, _ = fit_teacher(task, settings.Teacher(members=ALL_MEMBERS[:3], folds=3, epochs=2), 0, CPU)
    folds, train = folds_of(task, 3), task.numbers("train")
    before = teacher.member_logits(examples, folds)

    assert len(fitted_on) == 6 and set.union(*fitted_on.values()) == set(train.tolist())
    for member, name in enumerate(ALL_MEMBERS[:2]):
        for head in teacher.heads[name]:
            with torch.no_grad():
                head.head.layers[-1].bias += 1
            after = teacher.member_logits(examples, folds)
            scored = set(np.flatnonzero((after != before)[:, member, 0]).tolist())
            assert scored == set(range(len(examples))) - fitted_on[head]
            before = after

    # Swapping two labels leaves the class shares alone, so only a vote by those rows could move a score.
    labels = teacher.banks["neighbours"].labels
    pair = [np.flatnonzero((folds[train] == 0) & (labels == label))[0] for label in (0, 1)]
    labels[pair] = labels[pair[::-1]]
    moved = (teacher.member_logits(examples, folds) != before)[:, 2].any(axis=1)
    assert moved.any() and not moved[folds == 0].any()


def test_copies_share_a_fold_and_other_rows_have_none():
    folds = assign_folds([*map(str, range(50)), *map(str, range(50)), "val"], np.arange(101) < 100, 5)
    assert folds[:50].tolist() == folds[50:100].tolist()
    assert set(folds[:100]) == set(range(5)) and folds[100] == NO_FOLD


def test_the_papers_teacher_averages_two_members_and_survives_saving(tmp_path):
    task, examples = random_task()
    teacher, _ = fit_teacher(task, settings.Teacher(epochs=1), 0, CPU)
    teacher.save(Location.parse(str(tmp_path)))
    loaded = Teacher.load(Location.parse(str(tmp_path)))
    expected = (teacher.heads["alignment"][0](examples) + teacher.heads["text"][0](examples)) / 2
    logits = loaded.combine(loaded.member_logits(examples, folds_of(task, 1)))
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-6)


@pytest.mark.parametrize("member", ALL_MEMBERS)
def test_any_member_can_teach_alone(member):
    _, figures = fit_teacher(random_task()[0], settings.Teacher(members=[member], epochs=1), 0, CPU)
    assert figures["members"][member] == figures["members"]["combined"] | {"weight": 1}


def test_a_contrastive_head_retrieves_no_row_of_its_own_fold():
    """Two labels of one fold are swapped. Only the other folds' heads, which learn from them, may change."""
    task, examples = random_task()
    folds, own = folds_of(task, 3), settings.Teacher(members=["contrastive"], folds=3, epochs=2)
    before = fit_teacher(task, own, 0, CPU)[0].member_logits(examples, folds)
    pair = [np.flatnonzero((folds == 0) & (task.labels == label))[0] for label in (0, 1)]
    task.rows.loc[pair, "label"] = [1, 0]
    moved = (fit_teacher(task, own, 0, CPU)[0].member_logits(examples, folds) != before).any(axis=(1, 2))
    assert moved.tolist() == (folds != 0).tolist()


def test_each_encoder_gets_its_members_and_the_one_that_knows_gets_the_weight(tmp_path):
    task, examples = random_task(400)
    for example, label in zip(examples, task.labels, strict=True):
        example |= {"image_2": example["text"][:16] + 2 * np.float32(label), "text_2": example["image"][:16]}
    own = settings.Teacher(members=["neighbours", "text"], weights="fitted", folds=2, epochs=1)
    teacher, figures = fit_teacher(task, own, 0, CPU)
    weights = {name: member.get("weight") for name, member in figures["members"].items()}
    assert list(weights) == ["neighbours", "neighbours_2", "text", "text_2", "combined"]
    assert weights["neighbours_2"] > 3 * weights["neighbours"]
    teacher.save(folder := Location.parse(str(tmp_path)))
    folds = folds_of(task, 2)
    np.testing.assert_array_equal(
        *(own.combine(own.member_logits(examples, folds)) for own in (teacher, Teacher.load(folder)))
    )


def test_a_meme_and_its_copies_never_vote_but_its_picture_with_other_words_does():
    picture, words, other_words = np.eye(3, dtype="float32")
    query = torch.tensor(np.array([[picture, words]]))
    copies = [[picture, words], [picture + 0.05 * words, words]]

    def margin(embeddings, labels):
        bank = Bank(np.array(embeddings), np.array(labels), np.full(len(labels), NO_FOLD))
        return vote(bank, query, np.array([NO_FOLD]), 20, 2).diff().item()

    assert margin([*copies, [words, picture]], [1, 1, 0]) == 0
    assert margin([*copies, [picture, other_words]], [1, 1, 0]) < 0


def test_the_vote_is_the_same_however_the_bank_is_chunked(monkeypatch):
    generator = np.random.default_rng(0)
    bank = Bank(generator.normal(size=(90, 2, 8)), generator.integers(2, size=90), np.arange(90) % 3)
    arguments = (bank, torch.tensor(generator.normal(size=(6, 2, 8))), np.array([0, 1, 2, -1, -1, 0]), 5, 2)
    whole = vote(*arguments)
    monkeypatch.setattr(neighbours, "_BANK_CHUNK", 4)
    torch.testing.assert_close(vote(*arguments), whole)


def test_fitted_weights_calibrate_a_good_member_and_silence_bad_ones():
    generator = np.random.default_rng(0)
    odds = generator.normal(0, 2, 5000)
    labels = (generator.logistic(size=5000) < odds).astype(int)
    members = np.column_stack([4 * odds, generator.normal(size=5000), -odds])
    weights, _ = fit_member_weights(np.stack([np.zeros_like(members), members], axis=-1), labels, 2)
    assert weights == pytest.approx([0.25, 0, 0], abs=0.05)
