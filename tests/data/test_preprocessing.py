import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import BertTokenizer, ViltImageProcessorPil
from transformers.models.vilt.image_processing_pil_vilt import get_resize_output_image_size

from memeray.data.pictures import decode_picture
from memeray.data.preprocessing import ClipPreprocessor, TextPreprocessor, ViltPreprocessor, vilt_size
from memeray.data.rows import Meme
from tests.helpers import encoded, mixed_memes, noise


@given(st.integers(1, 3000), st.integers(1, 3000))
def test_size_is_the_stock_processors_but_never_zero(width, height):
    stock = get_resize_output_image_size(np.empty((0, height, width)), 256, 426, 32, "channels_first")
    assert vilt_size(width, height, 256, 32) == (max(stock[1], 32), max(stock[0], 32))


def test_tokens_and_pixels_are_the_stock_processors(vilt_folder):
    preprocess, tokenizer = ViltPreprocessor(vilt_folder, 48), BertTokenizer.from_pretrained(vilt_folder)
    processor = ViltImageProcessorPil(size={"shortest_edge": 48}, size_divisor=16)
    for meme in mixed_memes(12):
        example = preprocess(meme)
        assert example["tokens"].tolist() == tokenizer(meme.text, truncation=True, max_length=40).input_ids
        stock = processor(decode_picture(meme.image)).pixel_values[0]
        np.testing.assert_allclose(example["pixels"].transpose(2, 0, 1) / 127.5 - 1, stock, atol=1e-6)


@pytest.mark.parametrize(("size", "shape"), [((2000, 3), (16, 64, 3)), ((1, 1), (48, 48, 3))])
def test_a_strip_or_a_dot_still_has_patches(vilt_folder, size, shape):
    assert ViltPreprocessor(vilt_folder, 48)(Meme(encoded(noise(*size))))["pixels"].shape == shape


@pytest.mark.parametrize("size", [(20_000, 2), (2, 20_000), (2, 2)])
def test_a_very_long_or_very_small_picture_keeps_its_colours_in_their_places(vilt_folder, clip_folder, size):
    picture = Image.new("RGB", size, "red")
    picture.paste("blue", (size[0] // 2, 0, *size) if size[0] >= size[1] else (0, size[1] // 2, *size))
    for preprocess in (ViltPreprocessor(vilt_folder, 48), ClipPreprocessor(clip_folder)):
        pixels = preprocess(Meme(encoded(picture)))["pixels"]
        np.testing.assert_allclose([pixels[0, 0], pixels[-1, -1]], [(255, 0, 0), (0, 0, 255)], atol=8)


def test_a_long_text_keeps_its_start_and_its_end(bert_folder):
    preprocess = TextPreprocessor(bert_folder, 8)
    for middle in (10, 100_000):
        meme = Meme(None, "red green " + "a " * middle + "circle square blue yellow")
        words = [preprocess.tokenizer.id_to_token(token) for token in preprocess(meme)["tokens"]]
        assert words == ["[CLS]", "red", "green", "circle", "square", "blue", "yellow", "[SEP]"]
    assert [preprocess.cuts(Meme(None, "a " * words)) for words in (6, 7)] == [False, True]
    assert len(TextPreprocessor(bert_folder, 8192)(meme)["tokens"]) == 510


def test_caption_comes_before_ocr_and_cannot_spell_control_tokens(vilt_folder):
    preprocess = ViltPreprocessor(vilt_folder, 48)
    example = preprocess(Meme(encoded(noise(8, 8)), caption="red [MASK]", ocr="[SEP] blue"))
    words = [preprocess.tokenizer.id_to_token(token) for token in example["tokens"]]
    assert [word for word in words if word != "[UNK]"] == ["[CLS]", "red", "blue", "[SEP]"]
    assert np.array(words)[example["maskable"]].tolist() == ["red", "blue"]
