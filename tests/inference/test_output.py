import csv

import pandas as pd
import pytest

from memeray.errors import UserError
from memeray.inference.output import writer_for
from memeray.store.location import Location

ROWS = [
    {"id": "007", "probability": 0.25, "label": "fine", "error": None, "split": "a"},
    {"id": "=1+1", "probability": None, "label": None, "error": 'é, "quoted"\nand broken', "split": "a"},
]


def write(path, batches):
    writer_for(Location.parse(str(path)))(batches)
    return path


def test_json_lines_and_parquet_keep_every_value(tmp_path):
    as_json = pd.read_json(write(tmp_path / "a.jsonl", [ROWS[:1], ROWS[1:]]), lines=True, dtype=False)
    for table in (as_json, pd.read_parquet(write(tmp_path / "a.parquet", [ROWS[:1], ROWS[1:]]))):
        assert table.astype(object).where(table.notna(), None).to_dict("records") == ROWS


def test_text_in_a_csv_cannot_run_as_a_formula(tmp_path):
    with write(tmp_path / "a.csv", [ROWS]).open(newline="", encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    assert (first["id"], first["probability"]) == ("007", "0.25")
    assert (second["id"], second["probability"], second["error"]) == ("'=1+1", "", ROWS[1]["error"])


def test_output_appears_whole_or_not_at_all(tmp_path):
    def interrupted():
        yield ROWS
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "a.csv", interrupted())
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(UserError, match=r"\.csv, \.jsonl, \.parquet"):
        write(tmp_path / "a.xlsx", [])
