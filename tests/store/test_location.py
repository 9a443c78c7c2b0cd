"""The same promises on disk and in MinIO."""

import os

import pytest

from memeray.data.recognise import open_source
from memeray.data.source import load_memes
from memeray.errors import Failure, UserError
from memeray.store.location import Location
from tests.helpers import memeray, mmhs


def test_files_are_written_listed_read_and_removed(root):
    for name in ("a/one", "a/b/two + é", "ab"):
        (root / name).write_bytes(name.encode())
    assert (root / "a").is_folder() and not (root / "a").is_file() and not (root / "ab").is_folder()
    assert [folder.name for folder in root.folders()] == ["a"]
    assert [(entry.name, entry.size) for entry in (root / "a").files()] == [("one", 5)]
    assert {entry.name for entry in (root / "a").files(recursive=True)} == {"one", "b/two + é"}
    assert [(root / "a/one").read_range(*span) for span in ((2, 2), (2, 99), (99, 2))] == [b"on", b"one", b""]
    (root / "a/one").copy_to(root / "c/copy")
    (root / "a").delete()
    assert {entry.name for entry in root.files(recursive=True)} == {"ab", "c/copy"}
    for reading in (Location.read_bytes, lambda missing: missing.copy_to(root / "other")):
        with pytest.raises(FileNotFoundError):
            reading(root / "a/one")


def test_a_local_copy_follows_its_source(root):
    for content in (b"old", b"new"):
        with (root / "model").staged_folder() as folder:
            (folder / "weights").write_bytes(content)
        assert (
            ((root / "model").local() / "weights").read_bytes()
            == (root / "model/weights").local().read_bytes()
            == content
        )


def test_a_table_cut_short_is_named(root):
    (root / "shard.parquet").write_bytes(b"PAR1 and then nothing")
    with pytest.raises(Failure, match=r"shard\.parquet is cut short"):
        (root / "shard.parquet").read_table()


def test_a_dataset_in_a_bucket_reads_as_it_does_on_disk_and_its_fingerprint_follows_its_pictures(bucket, tmp_path):
    def read(uri):
        source = open_source(uri)
        return list(map(repr, load_memes(source.files, list(source.records()))))

    remote = Location.parse(f"{bucket}/tweets/")
    for folder in (Location(str(tmp_path)), remote):
        with folder.staged_folder() as path:
            mmhs(path, {"train": range(5), "val": [5]})
            (path / "img_resized/2.jpg").unlink()
            (path / "img_txt").mkdir()
            (path / "img_txt/1.json").write_text('{"img_text": "a blue circle"}')
    assert read(str(remote)) == read(str(tmp_path)) and "is missing" in read(str(remote))[2]
    before = open_source(str(remote)).fingerprint()
    assert open_source(str(remote)).fingerprint() == before
    (remote / "img_resized/1.jpg").write_bytes((remote / "img_resized/1.jpg").read_bytes()[::-1])
    assert open_source(str(remote)).fingerprint() != before


@pytest.mark.parametrize(
    "uri", ["s3://key:hunter2@memes/a", "s3://key:hun/ter2@memes", "s3://memes/a?secret_key=hunter2"]
)
def test_an_address_with_a_secret_is_refused_without_quoting_it(uri):
    with pytest.raises(UserError, match="no credentials") as refusal:
        Location.parse(uri)
    assert "hun" not in str(refusal.value)


@pytest.mark.parametrize(
    ("store", "change", "status", "message"),
    [
        ("s3://absent", {}, 2, "There is no bucket absent"),
        ("s3://memes", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, 2, "SignatureDoesNotMatch"),
        ("s3://memes", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, 2, "has no AWS credentials"),
        ("s3://memes", {"AWS_ENDPOINT_URL": "http://me:hunter2@127.0.0.1:9"}, 1, "S3 at 127.0.0.1:9 does not answer"),
        ("s3://memes", {"AWS_ENDPOINT_URL": "me:hunter2@127.0.0.1:9"}, 2, "AWS_ENDPOINT_URL or the AWS region is"),
    ],
)
def test_a_store_out_of_reach_gives_one_clear_message(bucket, store, change, status, message):
    process = memeray("run", "--store", store, env=os.environ | change)
    assert process.returncode == status and message in process.stderr and "hunter2" not in process.stderr
    assert len(process.stderr.splitlines()) == 1
