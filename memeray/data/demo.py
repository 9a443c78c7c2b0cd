"""Harmless memes for the demo, in HarMeme's layout.

Each shows a coloured shape, and its caption names a colour. The positive class is a caption that names the wrong
one. Every colour is drawn and named equally often in both classes, so neither picture nor caption tells it alone.
"""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 220), "yellow": (235, 205, 40)}
SHAPES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 24}
CAPTIONS = (
    "look at this {colour} {shape}",
    "my favourite {shape} is {colour}",
    "when you finally find a {colour} {shape}",
    "one does not simply draw a {colour} {shape}",
    "{colour} is the best colour for a {shape}",
    "a {colour} {shape} on a monday morning",
)
WORDS = sorted({*COLOURS, *SHAPES, *(word for text in CAPTIONS for word in text.split() if word.isalpha())})
SPLITS = {"train": 2000, "val": 300, "test": 300}

_WRONG_SHARE = 0.35


def draw_meme(generator: np.random.Generator) -> tuple[bytes, str, int]:
    """A PNG file, its caption and its label."""
    colour, other = generator.choice(list(COLOURS), 2, replace=False)
    shape = generator.choice(list(SHAPES))
    width, height = generator.integers(64, 112, size=2).tolist()
    picture = Image.new("RGB", (width, height), (int(generator.integers(200, 256)),) * 3)
    x, y, radius = generator.uniform(0.4, 0.6, size=3) * (width, height, min(width, height))
    shade = tuple(np.clip(COLOURS[colour] + generator.integers(-20, 21, size=3), 0, 255).tolist())
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), SHAPES[shape], generator.uniform(0, 360), fill=shade)
    file = io.BytesIO()
    picture.save(file, "PNG")
    is_wrong = generator.random() < _WRONG_SHARE
    caption = generator.choice(CAPTIONS).format(colour=other if is_wrong else colour, shape=shape)
    return file.getvalue(), caption, int(is_wrong)


def write_demo_memes(folder: Path, splits: dict[str, int] = SPLITS) -> None:
    generator = np.random.default_rng(0)
    for name in ("annotations", "images"):
        (folder / name).mkdir()
    for split, count in splits.items():
        with (folder / f"annotations/{split}.jsonl").open("wb") as annotations:
            for number in range(count):
                picture, caption, label = draw_meme(generator)
                name = f"{split}_{number}"
                (folder / f"images/{name}.png").write_bytes(picture)
                labels = ["very harmful" if label else "not harmful"]
                entry = {"id": name, "image": f"{name}.png", "text": caption, "labels": labels}
                annotations.write(json.dumps(entry).encode() + b"\n")
