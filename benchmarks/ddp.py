"""ViLT BitFit on two one-core workers against one, and the share of a step that their gradient exchange takes.

    python benchmarks/ddp.py --data HARMEME --backbone VILT_FOLDER

Both run memeray's own loop on the same global batches, with gloo over loopback. The exchange is timed alone, between
workers that are in step: DDP hides some of it behind the backward pass, and waiting for a slower worker is not in it.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from memeray.config.settings import Student as Settings
from memeray.data.preprocessing import ViltPreprocessor
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.models.bitfit import trainable
from memeray.models.compute import Compute
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.models.vilt import Vilt
from memeray.runtime.process import keep_freed_memory
from memeray.training.loop import Loop, Rows, Worksite
from memeray.training.objectives import Classification

_WARM_UP = 2


def work(rank: int, workers: int, options: argparse.Namespace, folder: str) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=workers)
    settings, compute, source = Settings(epochs=1), Compute.find("auto", torch.device("cpu")), open_source(options.data)
    records = list(itertools.islice(source.records(), (_WARM_UP + options.steps) * settings.batch_size))
    preprocess = ViltPreprocessor(options.backbone, settings.short_side)
    examples = [preprocess(load_meme(source.files, record)) for record in records]
    model = compute.place(Student(Vilt(options.backbone), HeadShape("linear", 2), "bitfit"))

    ends, numbers = [], np.arange(len(records))
    site = Worksite(compute, report=lambda update: None if update.milestone else ends.append(time.perf_counter()))
    rows = Rows(numbers, numbers.astype(np.uint64), lambda batches: ([examples[n] for n in own] for own in batches))
    Loop(Classification(model, np.array([own.label for own in records]), np.ones(2)), rows, settings, 0, site).run()

    gradients, exchanges = torch.zeros(sum(tensor.numel() for tensor in trainable(model).values())), []
    for _ in range(100):
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(gradients)
        dist.all_reduce(torch.zeros(1))
        exchanges.append(time.perf_counter() - started)
    if rank == 0:
        steps = np.diff(ends)[_WARM_UP - 1 :].tolist()
        figures = {"steps": steps, "exchange": statistics.mean(exchanges), "bytes": gradients.nbytes}
        Path(folder, "figures.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--backbone", required=True, type=Path)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    results = []
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(work, (workers, options, folder), nprocs=workers)
            results.append(json.loads(Path(folder, "figures.json").read_text()))
    one, two = results
    ratios, step = np.divide(one["steps"], two["steps"]), statistics.median(two["steps"])
    print(f"median step: {statistics.median(one['steps']):.2f} s on one worker, {step:.2f} s on two")
    print(f"median ratio {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")
    print(
        f"exchange: {two['bytes']:,} bytes in {1000 * two['exchange']:.1f} ms, {two['exchange'] / step:.2%} of a step"
    )


if __name__ == "__main__":
    main()
