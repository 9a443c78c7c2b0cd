import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import BertTokenizer, ViltImageProcessorPil
from transformers.models.vilt.image_processing_pil_vilt import get_resize_output_image_size

from memeray.data.pictures import decode_picture
from memeray.data.preprocessing import ViltPreprocessor, vilt_size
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


def test_caption_comes_before_ocr_and_cannot_spell_control_tokens(vilt_folder):
    preprocess = ViltPreprocessor(vilt_folder, 48)
    example = preprocess(Meme(encoded(noise(8, 8)), caption="red [MASK]", ocr="[SEP] blue"))
    words = [preprocess.tokenizer.id_to_token(token) for token in example["tokens"]]
    assert [word for word in words if word != "[UNK]"] == ["[CLS]", "red", "blue", "[SEP]"]
    assert np.array(words)[example["maskable"]].tolist() == ["red", "blue"]
