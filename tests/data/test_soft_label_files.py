import numpy as np
import pandas as pd
import pytest

from memeray.data.soft_label_files import read_logits
from memeray.errors import UserError
from memeray.store.location import Location


def read(folder, content, classes=2):
    (folder / "labels.jsonl").write_bytes(content.encode())
    return read_logits(Location(f"{folder}/labels.jsonl"), pd.Series(["7", "08"]), classes)


@pytest.mark.parametrize(
    "content",
    [
        '{"id": "7", "logits": [0, 1.5], "confidence": 0.7}\n{"id": "08", "logits": [0, -2]}',
        '\ufeff{"id": "08", "logits": -2}\r\n\r\n{"id": 7.0, "logits": [1.5]}\r\n{"id": "9", "logits": 3}\r\n',
        '{"id": 7, "logits": 1.5, "split": "Train"}\n{"id":7,"logits":9,"split":"val"}\n{"id": "08", "logits": -2}',
    ],
)
def test_any_spelling_gives_the_rows_logits_in_their_order(tmp_path, content):
    np.testing.assert_array_equal(read(tmp_path, content), [[0, 1.5], [0, -2]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": 8, "logits": 1}', "no logits for 1 of 2 rows, such as the id '08'"),
        ('{"id": 7, "logits": 2}', "line 2: an earlier line has this id"),
        ('{"logits": 2}', "line 2: `id` is missing"),
        ('{"id": "08", "logits": [1, 2, 3]}', "line 2: `logits` must be 2 numbers"),
        ('{"id": "08", "logits": [NaN, 2]}', "must be 2 numbers"),
        ('{"id": "08", "logits": true}', "must be 2 numbers"),
        ('{"id": "08", "confidence": 0.9}', "must be 2 numbers"),
        ('{"id": "08", "logi', "line 2: not valid JSON"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, '{"id": 7, "logits": 1}\n' + line)
