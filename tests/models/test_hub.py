import shutil

import pytest
import torch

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
    torch.save({"other": torch.zeros(1)}, copy / "pytorch_model.bin")
    assert revision(copy) != revision(vilt_folder)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "tokenizer.json"])
def test_a_folder_cloned_without_its_large_files_is_refused(vilt_folder, tmp_path, name):
    (shutil.copytree(vilt_folder, tmp_path / "copy") / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match=f"{name} is cut short"):
        find_pretrained(str(tmp_path / "copy"), TRANSFORMERS, "student.backbone")


def test_the_wrong_kind_of_folder_is_refused(vilt_folder):
    with pytest.raises(UserError, match=r"has no open_clip_config\.json"):
        find_pretrained(str(vilt_folder), OPEN_CLIP, "teacher.backbone")
    with pytest.raises(UserError, match="neither a folder"):
        find_pretrained(str(vilt_folder / "gone"), OPEN_CLIP, "teacher.backbone")
