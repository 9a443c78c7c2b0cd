import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memeray.config.settings import Data
from memeray.data.randomness import hash_text, row_seeds, uniform
from memeray.data.roles import assign_roles, kept_from_training
from memeray.data.shards import positions


def index_of(splits, unlabelled=()):
    return pd.DataFrame(
        {
            "split": split,
            "id": str(n),
            "label": None if split in unlabelled else n % 4 // 3,
            "fingerprint": f"{split}{n}",
        }
        for split, count in splits.items()
        for n in range(count)
    )


def roles_by_split(rows):
    return rows.groupby(["split", "role"]).size().to_dict()


def test_a_labelled_test_split_is_held_out_and_train_stays_whole():
    index = index_of({"train": 40, "dev_seen": 8, "dev_unseen": 8, "test_seen": 12, "test_unseen": 12})
    expected = {("train", "train"): 40, ("dev_seen", "val"): 8, ("test_seen", "held_out"): 12}
    assert roles_by_split(assign_roles(index, Data())) == expected


def test_without_one_a_stratified_share_of_train_is_held_out():
    index = index_of({"train": 400, "dev": 8, "test": 9}, unlabelled=["test"])
    index.loc[410, "label"] = 1
    rows = assign_roles(index, Data())
    assert roles_by_split(rows) == {("train", "train"): 360, ("train", "held_out"): 40, ("dev", "val"): 8}
    assert rows.loc[rows["role"] == "held_out", "label"].sum() == 10


@given(st.integers(1, 3), st.randoms())
def test_data_without_splits_is_divided_by_class_and_copies_stay_together(copies, random):
    index = pd.concat([index_of({"train": 400})] * copies).sample(frac=1, random_state=random.getrandbits(30))
    rows = assign_roles(index.reset_index(drop=True), Data())
    assert (rows.groupby("fingerprint")["role"].nunique() == 1).all()
    counts = rows.groupby("role")["label"].agg(["size", "sum"]) // copies
    assert counts.T.to_dict("list") == {"held_out": [40, 10], "val": [36, 9], "train": [324, 81]}


@given(st.lists(st.integers(0, 30), min_size=10, max_size=80), st.floats(0, 0.5), st.randoms())
def test_held_out_rows_have_no_copy_in_another_role_and_ignore_row_order(memes, share, random):
    index = index_of({"train": len(memes) - 4, "val": 4}).assign(fingerprint=list(map(str, memes)))
    rows = assign_roles(index, Data(holdout=share))
    held_out = rows[rows["role"] == "held_out"]
    assert not set(held_out["fingerprint"]) & set(rows.loc[rows["role"] != "held_out", "fingerprint"])
    shuffled = assign_roles(index.sample(frac=1, random_state=random.getrandbits(30)), Data(holdout=share))
    assert set(shuffled.loc[shuffled["role"] == "held_out", "id"]) == set(held_out["id"])


def test_folds_share_out_the_training_split_and_leave_the_test_split_alone():
    index = index_of({"train": 301, "test": 20})
    folds = [assign_roles(index, Data(holdout=1 / 3, fold=fold)) for fold in range(3)]
    held_out = pd.concat(rows[rows["role"] == "held_out"] for rows in folds)
    assert sorted(held_out["fingerprint"]) == sorted(index["fingerprint"][:301])
    assert all(set(rows["split"]) == {"train"} for rows in folds)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_study_hides_and_spoils_only_training_labels(classes):
    index = index_of({"train": 2000, "val": 40, "test": 40}).assign(label=np.arange(2080) % classes)
    rows = assign_roles(index, Data(label_share=0.1, label_noise=0.2))
    is_wrong = rows["label"] != index["label"].to_numpy()[positions(rows, index)]
    assert is_wrong.groupby(rows["role"]).agg(["size", "sum"]).T.to_dict("list") == {
        "train": [200, 40],
        "val": [40, 0],
        "held_out": [40, 0],
    }
    assert set(rows["label"]) == set(range(classes))


def test_splits_without_labels_or_a_role_are_kept_from_training_too():
    index = index_of({"train": 100, "dev_seen": 4, "dev_unseen": 4, "test_seen": 4}, unlabelled=["test_seen"])
    barred = set(kept_from_training(index, Data(label_share=0.5)))
    assert barred >= set(index["fingerprint"][100:]) and len(barred) == 12 + 10


def test_joins_go_by_split_and_id_and_refuse_lost_or_doubled_rows():
    stored = index_of({"train": 3, "val": 3})
    assert positions(stored.iloc[[4, 1]], stored).tolist() == [4, 1]
    with pytest.raises(ValueError, match="missing"):
        positions(stored, stored.iloc[1:])
    with pytest.raises(ValueError, match="twice"):
        positions(stored, pd.concat([stored, stored]))


def test_draws_are_uniform_and_differ_with_row_seed_and_epoch():
    hashes = hash_text(map(str, range(2000)))
    draws = [uniform(row_seeds(hashes, seed, epoch), 10).ravel() for seed, epoch in [(0, 0), (0, 1), (1, 0)]]
    np.testing.assert_allclose(np.histogram(draws[0], 5, (0, 1))[0], 4000, rtol=0.06)
    np.testing.assert_allclose(np.corrcoef([*draws, np.roll(draws[0], 1)]), np.eye(4), atol=0.03)
    np.testing.assert_array_equal(uniform(row_seeds(hashes[7:8], 0, 0), 10)[0], draws[0][70:80])
