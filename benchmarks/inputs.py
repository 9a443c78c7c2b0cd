"""How many memes a second one CPU core can prepare for ViLT, and so how many cores a GPU needs.

python benchmarks/inputs.py --data HARMEME --backbone VILT_FOLDER
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from memeray.config.settings import VILT_SHORT_SIDE
from memeray.data.examples import Examples, in_batches, write_examples
from memeray.data.preprocessing import ViltPreprocessor
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.models.vilt import Vilt
from memeray.store.location import Location

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", required=True)
parser.add_argument("--backbone", required=True, type=Path)
arguments = parser.parse_args()
source, model = open_source(arguments.data), Vilt(arguments.backbone)
records, preprocess = list(source.records()), ViltPreprocessor(arguments.backbone, VILT_SHORT_SIDE)

with tempfile.TemporaryDirectory() as folder:
    started = time.process_time()
    index = write_examples(Location(folder), "all", (preprocess(load_meme(source.files, own)) for own in records))
    print(f"decoding, resizing and storing, once: {len(records) / (time.process_time() - started):,.0f} memes/s")

    feed, order = Examples(index.assign(file=f"{folder}/all")), np.random.default_rng(0).permutation(len(records))
    started = time.process_time()
    for examples in feed(in_batches(order, 32)):
        np.concatenate(list(map(model._cut, examples)))
    print(
        f"reading and cutting into patches, each epoch: {len(records) / (time.process_time() - started):,.0f} memes/s"
    )
