import json
import shutil

import pytest

from memeray.config.loading import load_settings
from memeray.data.rows import SCHEMA
from memeray.errors import UserError
from memeray.stages import commands
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Pipeline
from memeray.store.artifacts import Store
from memeray.store.location import Location
from tests.helpers import hateful_memes, mmhs

pytestmark = pytest.mark.usefixtures("embedded_ray")


@pytest.fixture(scope="module")
def pipeline_for(tmp_path_factory):
    store = Store(Location.parse(str(tmp_path_factory.mktemp("store"))))
    return lambda data: Pipeline(load_settings(data=str(data)), store)


def test_every_row_is_stored_or_rejected_and_past_two_percent_it_stops(pipeline_for, tmp_path):
    data = hateful_memes(tmp_path, {"train": range(280), "dev": range(280, 300)})
    for number in range(6):
        (data / f"img/{number:05}.png").write_bytes(b"not a picture")
    output = commands.ingest(pipeline_for(data))
    assert output["splits"] == {"train": {"rows": 274, "positives": 137}, "dev": {"rows": 20, "positives": 10}}
    folder = Location.parse(output["uri"])
    rejects = list(map(json.loads, (folder / "rejects.jsonl").read_bytes().splitlines()))
    shards = [(folder / "shards" / file.name).read_table() for file in (folder / "shards").files()]
    assert output["rejected"] == 6 and len(shards) == 2
    assert all(shard.schema.equals(SCHEMA) for shard in shards)
    stored = [name for shard in shards for name in shard["id"].to_pylist()]
    assert sorted(map(int, stored + [reject["id"] for reject in rejects])) == list(range(300))

    (data / "img/00009.png").unlink()
    with pytest.raises(UserError, match=r"7 of 300 rows .* train\.jsonl, line 1: the file is not a picture"):
        commands.ingest(pipeline_for(data))


def test_the_same_rows_in_a_zip_leave_later_stages_in_place(pipeline_for, tmp_path):
    data = mmhs(tmp_path / "data", {"train": range(8), "val": [8, 9]})
    archive = shutil.make_archive(str(tmp_path / "tweets"), "zip", data)
    unpacked, packed = (ingest(pipeline_for(uri), str(uri)) for uri in (data, archive))
    assert unpacked.artifact.key != packed.artifact.key
    assert unpacked.shards.fingerprint == packed.shards.fingerprint
