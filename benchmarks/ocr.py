"""OCR's character error rate and speed, and what a model loses when it has only OCR's text.

    python benchmarks/ocr.py --data HARMEME --model MODEL

The data's own text is taken for the truth. Letter case and spacing are ignored, as the models ignore them.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

import memeray
from memeray.data.ocr import Ocr
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.evaluation.metrics import auroc, interval, resampled_aurocs


def edits(truth, read):
    """Levenshtein's distance."""
    letters, places = np.array(list(read), dtype="U1"), np.arange(len(read) + 1)
    row = places
    for letter in truth:
        row = np.concatenate([[row[0] + 1], np.minimum(row[1:] + 1, row[:-1] + (letters != letter))])
        row = np.minimum.accumulate(row - places) + places
    return row[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--split", default="val")
    parser.add_argument("--cores", type=int, default=2)
    arguments = parser.parse_args()
    source = open_source(arguments.data)
    records = [record for record in source.records() if record.split == arguments.split]
    given = [load_meme(source.files, record) for record in records]
    bare = [replace(meme, caption="", ocr="") for meme in given]

    # As in the stage: one picture on each core.
    ocr, started = Ocr("without_any_text", threads=1), time.perf_counter()
    with ThreadPoolExecutor(arguments.cores) as cores:
        read = list(cores.map(ocr, bare))
    print(f"{len(read)} pictures, {len(read) / (time.perf_counter() - started):.2f} a second")
    errors = np.array([edits(one.text.lower(), other.text.lower()) for one, other in zip(given, read, strict=True)])
    lengths = np.array([len(meme.text) for meme in given])
    print(
        f"character error rate {errors.sum() / lengths.sum():.3f}; median of a meme {np.median(errors / lengths):.3f}"
    )

    detector, labels = memeray.load(arguments.model), np.array([record.label for record in records])
    scores = {
        name: np.array([own.probability for own in detector.predict(memes)])
        for name, memes in {"given text": given, "OCR's text": read, "no text": bare}.items()
    }
    for name, own in scores.items():
        low, high = interval(resampled_aurocs(labels, own) - resampled_aurocs(labels, scores["given text"]))
        print(f"{name}: AUROC {auroc(labels, own):.3f}; change {low:+.3f} to {high:+.3f}")


if __name__ == "__main__":
    main()
