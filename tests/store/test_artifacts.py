from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from memeray.errors import UserError
from memeray.store.artifacts import Spec, Store
from memeray.store.location import Location

SPEC = Spec("stage", 1, {"a": 1, "b": {"c": 2}}, {"data": "x"})


@pytest.fixture
def store(tmp_path):
    return Store(Location.parse(str(tmp_path)))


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
    def write(number):
        draft = store.draft(SPEC)
        (draft / "file").write_json(number)
        return store.publish(SPEC, draft, {"writer": number}, "run")

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(write, range(8))
    assert others == [first] * 7
    assert (first.folder / "file").read_json() == first.result["writer"]
    assert len(first.folder.parent.children()) == 2


def test_an_interrupted_write_leaves_the_old_file(store):
    file = store.root / "file"
    file.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), file.create() as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert file.read_bytes() == b"old"
    assert len(store.root.children()) == 1


def test_publishing_removes_the_checkpoint_and_what_a_killed_write_left(store):
    store.checkpoint(SPEC).write_bytes(b"whole")
    (store.checkpoint(SPEC).parent / ".half-written").write_bytes(b"ha")
    folder = store.publish(SPEC, store.draft(SPEC), {}, "run").folder
    assert {file.base_name for file in folder.parent.children()} == {"manifest.json", folder.info().base_name}


def test_a_newer_format_is_refused(store):
    manifest = store.publish(SPEC, store.draft(SPEC), {}, "run").folder.parent / "manifest.json"
    manifest.write_json(manifest.read_json() | {"format": 99})
    with pytest.raises(UserError, match="Upgrade memeray"):
        store.find(SPEC)
