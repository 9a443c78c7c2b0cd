"""The words on a picture, read by RapidOCR."""

from dataclasses import replace
from importlib import metadata
from typing import Literal

import numpy as np
from PIL import ImageOps

from memeray.data.pictures import decode_picture
from memeray.data.rows import Meme
from memeray.errors import UserError

OcrRule = Literal["without_ocr_text", "without_any_text"]
"""Which pictures lack their words. The second is for data whose captions are the words on the picture."""

PACKAGES = ("rapidocr", "onnxruntime")

_LONGEST_SIDE = 1024
_SHORTEST_SIDE = 64


def ocr_version() -> str:
    """Its models are in its wheel, so this pins them too."""
    try:
        versions = [metadata.version(package) for package in PACKAGES]
    except metadata.PackageNotFoundError as error:
        raise UserError(
            f"Reading the words on pictures needs {error.name}. Install it with: pip install 'memeray[ocr]'."
        ) from None
    return versions[0]


def needs_ocr(meme: Meme, rule: OcrRule) -> bool:
    return meme.image is not None and not (meme.text if rule == "without_any_text" else meme.ocr.strip())


class Ocr:
    def __init__(self, rule: OcrRule, threads: int = -1) -> None:
        ocr_version()
        from rapidocr import RapidOCR

        self.rule = rule
        self.engine = RapidOCR(
            params={
                "Global.log_level": "critical",
                # Pictures are upright by now, and this step turns some lines over by mistake.
                "Global.use_cls": False,
                # By default it enlarges the shorter side to 736 pixels, which a meme's letters do not need.
                "Det.limit_side_len": _SHORTEST_SIDE,
                "EngineConfig.onnxruntime.intra_op_num_threads": threads,
            }
        )

    def __call__(self, meme: Meme) -> Meme:
        if not needs_ocr(meme, self.rule):
            return meme
        picture = decode_picture(meme.image)
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        # RapidOCR would enlarge a thin strip until its shorter side was this long.
        margins = [max(0, _SHORTEST_SIDE - side) for side in picture.size]
        blue_first = np.asarray(ImageOps.expand(picture, (0, 0, *margins), "white"))[..., ::-1]
        lines = getattr(self.engine(np.ascontiguousarray(blue_first)), "txts", None)
        return replace(meme, ocr=" ".join(lines or ()))
