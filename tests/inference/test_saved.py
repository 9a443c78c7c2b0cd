import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch

import memeray
from memeray.data.demo import WORDS
from memeray.inference import saved
from memeray.inference.explain import explain
from tests.helpers import mixed_memes

MEMES = mixed_memes(6)


def test_the_delta_on_its_own_backbone_is_the_whole_model_and_refuses_any_other(student, tmp_path):
    model, backbone = student
    small = shutil.copytree(model.folder.local(), tmp_path / "small", ignore=shutil.ignore_patterns(saved.BACKBONE))
    assert memeray.load(small, backbone=backbone).predict(MEMES) == memeray.load(str(model.folder)).predict(MEMES)
    with pytest.raises(memeray.UserError, match="tuned on another backbone"):
        memeray.load(small, backbone=str(model.folder / saved.BACKBONE))
    with pytest.raises(memeray.UserError, match="has no backbone/"):
        memeray.load(small)


def test_threads_that_share_a_detector_get_their_own_answers(student):
    detector = memeray.load(str(student[0].folder))
    alone = [detector.predict([meme]) for meme in MEMES]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda meme: detector.predict([meme]), MEMES * 5)) == alone * 5


def test_words_past_the_token_limit_are_marked_and_never_slide_in(student):
    detector, words = memeray.load(str(student[0].folder)), np.random.default_rng(0).permutation(WORDS * 2)[:55]
    found = explain(detector, memeray.Meme(MEMES[0].image, " ".join(words)))
    assert 10 < len(found.parts.unread) < 45 and np.abs(found.effects[list(found.parts.unread)]).max() < 1e-5
    read = [own for number, own in enumerate(words) if number not in found.parts.unread]
    assert found.parts.without([0]).text == " ".join(read[1:])
    assert detector.predict([found.parts.without([])])[0].probability == pytest.approx(found.prediction.probability)


def test_a_model_that_learnt_from_given_ocr_text_says_once_that_it_lacks_it(student, capsys):
    detector = memeray.load(str(student[0].folder))
    detector.description = replace(detector.description, overlaid="without_ocr_text")
    detector.predict([replace(MEMES[0], ocr="red")])
    assert "OCR" not in capsys.readouterr().err
    assert "not a memeray.Meme" in detector.predict(iter([*MEMES[:1], "red"]))[1].error
    detector.predict(MEMES)
    assert capsys.readouterr().err.count("turn OCR on") == 1


def test_a_damaged_model_scores_nothing(student, tmp_path):
    folder = shutil.copytree(student[0].folder.local(), tmp_path / "model")
    head = safetensors.torch.load_file(folder / saved.HEAD)
    safetensors.torch.save_file({name: tensor * float("nan") for name, tensor in head.items()}, folder / saved.HEAD)
    with pytest.raises(memeray.UserError, match="not numbers"):
        memeray.load(folder).predict(MEMES)
    for file in (folder / saved.HEAD, *folder.glob("backbone/*.safetensors")):
        file.write_bytes(file.read_bytes()[:-9])
        with pytest.raises(memeray.UserError, match=f"{file.name} is cut short"):
            memeray.load(folder)
