import struct

import numpy as np
import pytest
from PIL import Image

from memeray.data.pictures import check_picture, decode_picture
from memeray.errors import RowError
from tests.helpers import encoded, noise


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (encoded(Image.new("I;16", (4, 4), 90 * 257)), (90, 90, 90)),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("P", (4, 4), 0), "GIF", transparency=0), (255, 255, 255)),
        (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(Image.new("RGB", (4, 4), (9, 99, 199)), "WEBP", lossless=True), (9, 99, 199)),
    ],
    ids=["grey", "16-bit", "transparent", "transparent palette", "CMYK", "WebP"],
)
def test_every_mode_gives_the_colour_that_a_person_sees(content, colour):
    np.testing.assert_allclose(decode_picture(content), np.broadcast_to(colour, (4, 4, 3)), atol=2)


def test_palettes_animations_and_half_transparency_keep_their_pixels():
    first, second = noise(6, 4).quantize(8), noise(6, 4, seed=1).quantize(8)
    for content in (encoded(first), encoded(first, "GIF", save_all=True, append_images=[second])):
        np.testing.assert_array_equal(decode_picture(content), first.convert("RGB"))
    veiled = decode_picture(encoded(Image.new("RGBA", (4, 4), (0, 100, 255, 128))))
    np.testing.assert_allclose(veiled, np.broadcast_to((127, 177, 255), (4, 4, 3)), atol=1)


def test_a_rotated_photograph_comes_upright():
    upright, exif = noise(6, 4), Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(decode_picture(encoded(upright.rotate(90, expand=True), exif=exif)), upright)


def test_too_many_pixels_are_refused():
    with pytest.raises(RowError, match="limit of 80,000,000"):
        decode_picture(encoded(Image.new("1", (9000, 9000))))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"])
def test_a_corrupted_file_decodes_or_is_a_row_error(format):
    whole, generator, refused = encoded(noise(16, 16), format), np.random.default_rng(0), 0
    for _ in range(100):
        content = bytearray(whole[: generator.integers(1, 2 * len(whole))])
        content[generator.integers(min(len(content), 60))] = generator.integers(256)
        try:
            assert decode_picture(bytes(content)).mode == "RGB"
        except RowError:
            refused += 1
    assert refused


@pytest.mark.parametrize("progressive", [False, True])
def test_the_quick_check_refuses_exactly_the_jpegs_that_cannot_be_decoded(progressive):
    def passes(read, content):
        try:
            read(bytes(content))
        except RowError:
            return False
        return True

    whole, generator = encoded(noise(90, 70), "JPEG", progressive=progressive), np.random.default_rng(0)
    outcomes = set()
    for _ in range(200):
        content = bytearray(whole[: generator.integers(1, 3 * len(whole))])
        content[generator.integers(len(content))] = generator.choice([255, generator.integers(256)])
        outcomes.add((passes(check_picture, content), passes(decode_picture, content)))
    assert outcomes == {(True, True), (False, False)}


def test_a_lossless_jpeg_passes_the_check():
    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    frame = segment(0xC3, struct.pack(">BHHB", 8, 64, 64, 1) + b"\x01\x11\x00")
    table, scan = segment(0xC4, b"\x00\x01" + bytes(16)), segment(0xDA, b"\x01\x01\x00\x01\x00\x00")
    content = b"\xff\xd8" + frame + table + scan + bytes(64 * 64 // 8) + b"\xff\xd9"
    check_picture(content)
    assert decode_picture(content).getcolors() == [(64 * 64, (128, 128, 128))]
