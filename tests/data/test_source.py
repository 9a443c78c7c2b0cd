import json
import shutil
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memeray.data.recognise import open_source
from memeray.data.shards import read_rows
from memeray.errors import UserError
from tests.helpers import encoded, hateful_memes, json_lines, mmhs, noise, write_files

PICTURE = encoded(noise(8, 8))
TWEET = 1114679353714016257  # Above 2**53, where a float would change it.


def read(path):
    source = open_source(str(path))
    table, rejects = read_rows(source.files, list(source.records()))
    return table.to_pylist(), rejects


def test_hateful_memes_keeps_ids_as_text_and_unlabelled_rows_unlabelled(tmp_path):
    splits = {"train": [1, 2], "dev_seen": [3], "dev_unseen": [3], "test_seen": [4]}
    rows, rejects = read(hateful_memes(tmp_path, splits, labelled=lambda split: split != "test_seen"))
    assert not rejects
    assert [(row["split"], row["id"], row["label"]) for row in rows] == [
        ("train", "1", 1),
        ("train", "2", 0),
        ("dev_seen", "3", 1),
        ("dev_unseen", "3", 1),
        ("test_seen", "4", None),
    ]


def test_repeated_captions_and_pictures_are_not_copies(tmp_path):
    entries = [("01", "a", "sun"), ("02", "a", "rain"), ("03", "b", "sun"), ("04", "a", " Sun ")]
    train = json_lines({"id": name, "img": f"{file}.png", "text": text, "label": 0} for name, file, text in entries)
    rows, _ = read(write_files(tmp_path, {"train.jsonl": train, "a.png": PICTURE, "b.png": encoded(noise(9, 9))}))
    assert [row["id"] for row in rows] == ["01", "02", "03", "04"]
    assert [row["fingerprint"] == rows[0]["fingerprint"] for row in rows] == [True, False, False, True]


def test_a_zip_with_a_folder_above_reads_as_the_folder_does(tmp_path):
    folder = hateful_memes(tmp_path / "top/data", {"train": [1, 2], "dev": [3]})
    archive = shutil.make_archive(str(tmp_path / "memes"), "zip", tmp_path / "top")
    assert read(archive) == read(folder) == read(tmp_path / "top")


def test_damage_in_a_zip_rejects_its_row_or_names_its_file(tmp_path):
    def damaged(content):
        archive = tmp_path / f"{len(content)}.zip"
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr("train.jsonl", '{"id": 1, "img": "a.png", "text": "hello"}')
            file.writestr("a.png", PICTURE)
        archive.write_bytes(archive.read_bytes().replace(content, content[::-1]))
        return archive

    assert "a.png cannot be read" in read(damaged(b"IHDR"))[1][0]["reason"]
    with pytest.raises(UserError, match=r"train\.jsonl"):
        read(damaged(b"hello"))


def test_harmeme_joins_both_degrees_of_harm(tmp_path):
    labels = [["not harmful"], ["somewhat harmful", "individual"], ["very harmful", "society"], []]
    train = json_lines({"id": f"m{n}", "image": "a.png", "text": "hi", "labels": own} for n, own in enumerate(labels))
    rows, _ = read(write_files(tmp_path, {"annotations/train.jsonl": train, "images/a.png": PICTURE}))
    assert [row["label"] for row in rows] == [0, 1, 1, None]


@pytest.mark.parametrize(
    ("votes", "label"), [([0, 0, 3], 0), ([0, 1, 5], 1), ([0], 0), ([0, 2], 1), ([0, 0, 0, 1], 0), ([0, 0, 1, 2, 4], 1)]
)
def test_mmhs_takes_the_majority_and_drops_the_link(tmp_path, votes, label):
    tweet = {"tweet_text": "tea &amp; cake https://t.co/aB3dE", "labels": votes}
    files = {"MMHS150K_GT.json": json.dumps({TWEET: tweet}), f"img_txt/{TWEET}.json": '{"img_text": "menu"}'}
    (row,), _ = read(write_files(mmhs(tmp_path, {"train": [TWEET]}), files))
    assert (row["id"], row["label"], row["caption"], row["ocr"]) == (str(TWEET), label, "tea & cake", "menu")


def test_mmhs_allows_missing_ocr_and_rejects_an_id_without_a_tweet(tmp_path):
    folder = write_files(mmhs(tmp_path, {"train": [1, 2]}), {"splits/val_ids.txt": "9\r\n", "img_txt/2.json": ""})
    rows, (reject,) = read(folder)
    assert [row["ocr"] for row in rows] == ["", ""]
    assert (reject["id"], reject["origin"]) == ("9", "splits/val_ids.txt, line 1")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"id": 2, "img": "gone.png", "text": ""}', "gone.png is missing"),
        pytest.param(b'{"id": 2, "img": "%s", "text": ""}' % (b"x" * 300), "is missing", id="long name"),
        (b'{"id": 2, "img": "cut.png", "text": ""}', "damaged"),
        (b'{"id": 2, "img": "train.jsonl", "text": ""}', "not a picture"),
        (b'{"id": 2, "img": "../outside.png", "text": ""}', "outside the dataset"),
        (b'{"id": 2, "img": "a.png", "text": "", "label": 2}', "neither 0 nor 1"),
        (b'{"id": 2, "img": "a.png", "caption": "hi"}', "`text` is missing"),
        (b'{"id": 1, "img": "a.png", "text": ""}', "same id"),
        (b'{"id": 2, "img": "a.png", "text": "caf\xe9"}', "not UTF-8"),
        (b'{"id": 2, "img"', "not valid JSON"),
    ],
)
def test_an_unreadable_row_is_rejected_with_its_line_and_reason(tmp_path, line, reason):
    train = b'{"id": 1, "img": "a.png", "text": "hi", "label": 0}\n\n' + line
    files = {"data/train.jsonl": train, "data/a.png": PICTURE, "data/cut.png": PICTURE[:-60], "outside.png": PICTURE}
    rows, (reject,) = read(write_files(tmp_path, files) / "data")
    assert len(rows) == 1
    assert reject["origin"] == "train.jsonl, line 3"
    assert reason in reject["reason"]


@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_any_caption_survives_however_the_file_was_saved(tmp_path_factory, captions, escaped, from_windows):
    entries = [{"id": n, "img": "a.png", "text": text} for n, text in enumerate(captions)]
    lines = [json.dumps(entry, ensure_ascii=escaped) for entry in entries]
    train = "\ufeff" + "\r\n".join([*lines, ""]) if from_windows else "\n".join(lines)
    rows, _ = read(write_files(tmp_path_factory.mktemp("data"), {"train.jsonl": train, "a.png": PICTURE}))
    assert [row["caption"] for row in rows] == captions


def test_fingerprint_follows_pictures_and_annotations(tmp_path):
    def fingerprint(files):
        return open_source(str(write_files(tmp_path, files))).fingerprint()

    row = '{"id": 1, "img": "a.png", "text": "hi", "label": %d}'
    first = fingerprint({"train.jsonl": row % 0, "a.png": PICTURE})
    assert fingerprint({"notes.txt": "unrelated"}) == first
    assert len({first, fingerprint({"train.jsonl": row % 1}), fingerprint({"a.png": encoded(noise(9, 9))})}) == 3


def test_what_is_not_one_known_dataset_is_refused(tmp_path):
    write_files(tmp_path, {"two/a/train.jsonl": "", "two/b/train.jsonl": "", "none/x.txt": "", "memes.tar": "x"})
    cases = {"two": "more than one", "none": "no layout", "memes.tar": "neither a folder", "gone": "does not exist"}
    for name, message in cases.items():
        with pytest.raises(UserError, match=message):
            open_source(str(tmp_path / name))
