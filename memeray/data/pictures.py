"""Picture files to the pixels that a person sees."""

import io
import re
import warnings

import numpy as np
from PIL import Image, ImageOps

from memeray.errors import RowError

MAX_PIXELS = 80_000_000
# Pillow's other readers include ones that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic")
# libjpeg does not scale such a JPEG, and would write whole rows into a buffer made for a draft's.
_LOSSLESS_FRAME = re.compile(b"\xff[\xc3\xc7\xcb\xcf]")
_TOO_LARGE = f"the picture has more than the limit of {MAX_PIXELS:,} pixels"

# Odd metadata is common and harmless. Set once, as `catch_warnings` is not safe across threads.
warnings.filterwarnings("ignore", module=r"PIL\.")


def is_picture_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def check_picture(content: bytes | None) -> None:
    """Raises what `decode_picture` would. At an eighth of its size, a JPEG is still read to its end."""
    decode_picture(content, least_size=(1, 1))


def decode_picture(content: bytes | None, least_size: tuple[int, int] | None = None) -> Image.Image:
    """Upright RGB, whatever the file's format, mode or extension. A post without a picture gets a blank one."""
    if content is None:
        return Image.new("RGB", (1, 1), "white")
    try:
        picture: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise RowError(_TOO_LARGE)
        if least_size and not _LOSSLESS_FRAME.search(content):
            picture.draft(None, least_size)
        ImageOps.exif_transpose(picture, in_place=True)
        return _to_rgb(picture)
    except Image.DecompressionBombError:
        raise RowError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise RowError(f"the file is not a picture in one of {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise RowError(f"the picture is damaged ({error})") from None


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):
        # `convert` clips 16-bit grey at 255, which turns nearly everything white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
