import shutil

import pytest

from memeray.errors import UserError
from memeray.models.hub import OPEN_CLIP, TRANSFORMERS, find_pretrained


def test_a_model_that_cannot_be_downloaded_is_named_with_the_way_out():
    with pytest.raises(UserError, match=r"Cannot download dandelin/vilt-b32-mlm .* pass student\.backbone=FOLDER"):
        find_pretrained("dandelin/vilt-b32-mlm", TRANSFORMERS, "student.backbone")


def test_a_folder_is_pinned_by_its_content_and_not_its_place(vilt_folder, tmp_path):
    def revision(folder):
        return find_pretrained(str(folder), TRANSFORMERS, "student.backbone").revision

    copy = shutil.copytree(vilt_folder, tmp_path / "copy")
    assert revision(copy) == revision(vilt_folder)
    with (copy / "pytorch_model.bin").open("ab") as file:
        file.write(b"\0")
    assert revision(copy) != revision(vilt_folder)


def test_the_wrong_kind_of_folder_is_refused(vilt_folder):
    with pytest.raises(UserError, match=r"has no open_clip_config\.json"):
        find_pretrained(str(vilt_folder), OPEN_CLIP, "teacher.backbone")
    with pytest.raises(UserError, match="neither a folder"):
        find_pretrained(str(vilt_folder / "gone"), OPEN_CLIP, "teacher.backbone")
