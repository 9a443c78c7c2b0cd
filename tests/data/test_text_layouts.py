import shutil

import pytest

from memeray.config.settings import Data
from memeray.data.recognise import open_source
from memeray.data.shards import read_rows
from memeray.errors import UserError
from tests.helpers import write_files


def read(path):
    source = open_source(str(path))
    table, rejects = read_rows(source.files, list(source.records()))
    named = [(row["split"], row["id"], row["label"], row["caption"]) for row in table.to_pylist()]
    return source.classes, named, [reject["origin"] for reject in rejects]


def test_imdb_as_released_in_a_folder_or_a_zip(tmp_path):
    files = {"train/pos/0_9.txt": "Lovely.<br />Café!", "train/neg/0_3.txt": "Dull.", "train/unsup/0_0.txt": "Long."}
    files |= {"test/pos/0_9.txt": "Fine.", "test/neg/1_1.txt": b"\xe9", "train/urls_pos.txt": "", "README": ""}
    write_files(tmp_path / "top/aclImdb", files)
    for path in (tmp_path / "top", shutil.make_archive(str(tmp_path / "imdb"), "zip", tmp_path / "top")):
        assert read(path) == (
            ("negative", "positive"),
            [
                ("train", "neg/0_3", 0, "Dull."),
                ("train", "pos/0_9", 1, "Lovely. Café!"),
                ("train", "unsup/0_0", None, "Long."),
                ("test", "pos/0_9", 1, "Fine."),
            ],
            ["test/neg/1_1.txt"],
        )


def test_trec_as_released(tmp_path):
    lines = b"NUM:date When is tea ?\r\n\nLOC:city Where is \xf0 ?\nWHO:else Who ?\n"
    classes, rows, rejects = read(write_files(tmp_path, {"train_5500.label": lines, "TREC_10.label": "ABBR:exp Eh ?"}))
    assert [(split, classes[label], text) for split, _, label, text in rows] == [
        ("train", "NUM", "When is tea ?"),
        ("train", "LOC", "Where is ð ?"),
        ("test", "ABBR", "Eh ?"),
    ]
    assert rejects == ["train_5500.label, line 4"]
    for settings, message in ({"positive": "NUM"}, "are fixed"), ({"classes": ["NUM", "LOC", "HUM"]}, "are ABBR, DESC"):
        with pytest.raises(UserError, match=message):
            open_source(str(tmp_path), Data(**settings))
