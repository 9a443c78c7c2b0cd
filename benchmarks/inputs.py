"""How many memes a second one CPU core can prepare for ViLT and, with a GPU, how many the training loop then takes.

python benchmarks/inputs.py --data HARMEME --backbone VILT_FOLDER
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from memeray.config.settings import VILT_SHORT_SIDE, Optimisation
from memeray.data.examples import Examples, in_batches, write_examples
from memeray.data.preprocessing import ViltPreprocessor
from memeray.data.randomness import hash_text
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.models.compute import Compute
from memeray.models.heads import HeadShape
from memeray.models.patches import Patches
from memeray.models.student import Student
from memeray.models.vilt import Vilt
from memeray.runtime.process import keep_freed_memory
from memeray.store.location import Location
from memeray.training.loop import Loop, Rows, Worksite
from memeray.training.objectives import Classification

BATCH, EPOCHS = 32, 12


def show(what, count, seconds):
    print(f"{what}: {count / seconds:,.0f} memes/s")


def epoch_seconds(folder, feed, count):
    """Of BitFit, from the stored examples."""
    compute, numbers, ends = Compute.find("auto"), np.arange(count), []
    student = compute.place(Student(Vilt(folder), HeadShape("linear", 2), "bitfit"))
    site = Worksite(compute, report=lambda update: update.milestone and ends.append(time.perf_counter()))
    rows, settings = Rows(numbers, hash_text(map(str, numbers)), feed), Optimisation(epochs=EPOCHS, batch_size=BATCH)
    loop, started = Loop(Classification(student, numbers % 2, np.ones(2)), rows, settings, 0, site), time.perf_counter()
    loop.run()
    return np.diff([started, *ends])


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", required=True)
parser.add_argument("--backbone", required=True, type=Path)
arguments = parser.parse_args()
source, preprocess = open_source(arguments.data), ViltPreprocessor(arguments.backbone, VILT_SHORT_SIDE)
records = list(source.records())
torch.set_num_threads(1)
keep_freed_memory()

with tempfile.TemporaryDirectory() as folder:
    started = time.process_time()
    index = write_examples(Location(folder), "all", (preprocess(load_meme(source.files, own)) for own in records))
    show("decoding, resizing and storing, once", len(records), time.process_time() - started)

    feed, order = Examples(index.assign(file=f"{folder}/all")), np.random.default_rng(0).permutation(len(records))
    started = time.process_time()
    for examples in feed(in_batches(order, BATCH)):
        Patches(examples, preprocess.patch).pixels(torch.device("cpu"))
    show("reading and gathering patches, each epoch", len(records), time.process_time() - started)

    if torch.cuda.is_available():
        first, *later = epoch_seconds(arguments.backbone, feed, len(records))
        show(f"the training loop, after a first epoch of {first:.1f} s", len(records), np.median(later))
