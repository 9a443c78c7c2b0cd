from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from memeray.errors import UserError
from memeray.store.artifacts import Spec
from memeray.store.finished import FinishedShards
from memeray.store.inventory import take_inventory
from memeray.store.location import Location

SPEC = Spec("stage", 1, {"a": 1, "b": {"c": 2}}, {"data": "x"})


def draft_with_a_shard(store):
    draft = store.draft(SPEC)
    (draft / "0.parquet").write_bytes(b"rows")
    return draft


def test_key_follows_every_part_of_the_spec_but_not_its_order():
    changes = [{"stage": "other"}, {"version": 2}, {"settings": {"a": 1, "b": {"c": 3}}}, {"inputs": {"data": "y"}}]
    assert len({SPEC.key, *(replace(SPEC, **change).key for change in changes)}) == 5
    assert replace(SPEC, settings={"b": {"c": 2}, "a": 1}).key == SPEC.key


def test_a_draft_is_invisible_until_published(store):
    draft = store.draft(SPEC)
    (draft / "file").write_bytes(b"content")
    assert store.find(SPEC) is None
    store.publish(SPEC, draft, {"rows": 3}, "run")
    assert (store.find(SPEC).folder / "file").read_bytes() == b"content"


def test_racing_writers_all_end_with_one_writers_artifact(store):
    drafts = [store.draft(SPEC) for _ in range(8)]
    for number, draft in enumerate(drafts):
        (draft / "file").write_json(number)
    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(lambda own: store.publish(SPEC, drafts[own], {"writer": own}, "run"), range(8))
    assert others == [first] * 7
    assert (first.folder / "file").read_json() == first.result["writer"]
    assert first.folder.parent.folders() == [first.folder]


def test_an_interrupted_write_leaves_the_old_file(store):
    file = store.root / "file"
    file.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), file.create() as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert file.read_bytes() == b"old"
    assert [entry.name for entry in store.root.files()] == ["file"]


def test_publishing_removes_the_checkpoint_and_what_a_killed_write_left(store):
    store.checkpoint(SPEC).write_bytes(b"whole")
    (store.checkpoint(SPEC).parent / ".half-written").write_bytes(b"ha")
    draft_with_a_shard(store)
    folder = store.publish(SPEC, draft_with_a_shard(store), {}, "run").folder
    assert {file.name for file in folder.parent.files(recursive=True)} == {"manifest.json", f"{folder.name}/0.parquet"}


@pytest.mark.parametrize("damage", [Location.delete, lambda file: file.write_bytes(b"ro")])
def test_an_artifact_that_has_lost_data_is_made_again(store, damage):
    damage(store.publish(SPEC, draft_with_a_shard(store), {}, "run").folder / "0.parquet")
    assert store.find(SPEC) is None
    assert (store.publish(SPEC, draft_with_a_shard(store), {}, "run").folder / "0.parquet").read_bytes() == b"rows"


def test_a_manifest_that_is_cut_short_counts_as_absent(store):
    (store.publish(SPEC, draft_with_a_shard(store), {}, "run").folder.parent / "manifest.json").write_bytes(b"{")
    assert store.find(SPEC) is None
    assert store.publish(SPEC, draft_with_a_shard(store), {"rows": 1}, "run").result == {"rows": 1}


def test_a_manifest_with_no_sizes_still_opens(store):
    artifact = store.publish(SPEC, draft_with_a_shard(store), {}, "run")
    manifest = artifact.folder.parent / "manifest.json"
    manifest.write_json({name: value for name, value in manifest.read_json().items() if name != "sizes"})
    assert store.find(SPEC) == artifact


def test_another_attempt_adopts_the_finished_shards_whose_files_are_whole(store):
    first, second = (
        FinishedShards(store.checkpoint(SPEC).parent, draft, "{}.parquet".format)
        for draft in (draft_with_a_shard(store), store.draft(SPEC))
    )
    first.add("0", {"rows": 4})
    first.add("1", {"rows": 5})
    (first.draft / "2.parquet").write_bytes(b"rows")
    first.add("2", {"rows": 6})
    (first.draft / "2.parquet").write_bytes(b"ro")
    assert second.adopt(["0", "1", "2", "3"]) == {"0": {"rows": 4}}
    first.draft.delete()
    assert (second.draft / "0.parquet").read_bytes() == b"rows"


def test_cleaning_removes_only_old_unpublished_attempts(store):
    def names():
        return {entry.name for entry in store.root.files(recursive=True)}

    store.publish(SPEC, draft_with_a_shard(store), {}, "run")
    store.ledger(replace(SPEC, stage="search")).write_json({})
    for name in ("notes/20270101/mine.txt", f"photos/{SPEC.key}/mine.txt"):
        (store.root / name).write_bytes(b"not memeray's")
    kept = names()
    draft_with_a_shard(store)
    store.checkpoint(replace(SPEC, version=2)).write_bytes(b"state")
    listed = take_inventory(store, clean_after_days=1)
    assert sorted(artifact["state"] for artifact in listed["artifacts"]) == ["ledger", "published", "unfinished"]
    assert listed["freed_bytes"] == 0 and len(names()) == len(kept) + 2
    assert take_inventory(store, clean_after_days=0)["freed_bytes"] == 9 and names() == kept


def test_a_newer_format_is_refused(store):
    manifest = store.publish(SPEC, draft_with_a_shard(store), {}, "run").folder.parent / "manifest.json"
    manifest.write_json(manifest.read_json() | {"format": 99})
    with pytest.raises(UserError, match="Upgrade memeray"):
        store.find(SPEC)
