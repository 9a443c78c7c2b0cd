"""ViLT's BitFit step, DAPT step and inference, against Transformers with dynamic padding.

    python benchmarks/vilt_step.py --data HARMEME --backbone VILT_FOLDER

Each side runs in a process of its own, so that peak memory is its own, and they take turns batch by batch. All get the
same memes, masks, threads, allocator settings and fused AdamW. No timed batch was seen before. Ratios are to the
quickest of Transformers' sides. It uses a GPU where there is one, and bf16 where there are instructions for it.
Every side at once needs about 25 GB.
"""

import argparse
import itertools
import multiprocessing
import resource
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from transformers import GradientCheckpointingLayer, ViltConfig, ViltForMaskedLM, ViltModel, logging

from memeray.data.examples import in_batches
from memeray.data.preprocessing import ViltPreprocessor, mask_id
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.models.bitfit import trainable, unfreeze_bitfit
from memeray.models.compute import Compute
from memeray.models.heads import HeadShape
from memeray.models.hub import TRANSFORMERS, find_pretrained
from memeray.models.student import Student
from memeray.models.vilt import MaskedVilt, Vilt
from memeray.runtime.process import keep_freed_memory
from memeray.training.objectives import Batch, MaskedWords, mask_words

# The passes through each matrix: forward, back to its inputs, and back to itself.
WORKS = {"bitfit": 2, "inference": 1, "dapt": 3}
WARM_UP_BATCHES = 2


def padded(examples, device):
    """What ViLT's processor gives with `padding=True`."""
    tokens = [torch.from_numpy(example["tokens"]).long() for example in examples]
    height, width = np.max([example["pixels"].shape[:2] for example in examples], axis=0)
    pixels = torch.zeros(len(examples), 3, height, width)
    pixel_mask = torch.zeros(len(examples), height, width, dtype=torch.long)
    for row, example in enumerate(examples):
        own_height, own_width, _ = example["pixels"].shape
        pixels[row, :, :own_height, :own_width] = torch.from_numpy(example["pixels"]).permute(2, 0, 1) / 127.5 - 1
        pixel_mask[row, :own_height, :own_width] = 1
    inputs = {
        "input_ids": nn.utils.rnn.pad_sequence(tokens, batch_first=True),
        "attention_mask": nn.utils.rnn.pad_sequence(list(map(torch.ones_like, tokens)), batch_first=True),
        "pixel_values": pixels,
        "pixel_mask": pixel_mask,
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def seeds(examples):
    return np.arange(len(examples), dtype=np.uint64)


class Side:
    """`prepare` is not timed, which favours Transformers: memeray assembles its batch in `output`."""

    def __init__(self, work, model, compute):
        self.work, self.model, self.compute = work, model, compute
        self.optimiser = torch.optim.AdamW(trainable(model).values(), lr=1e-5, fused=True)

    def step(self, parts):
        for part in parts:
            with self.compute.autocast(), torch.inference_mode(self.work == "inference"):
                output = self.output(part)
            if self.work == "bitfit":
                output = F.cross_entropy(output.float(), torch.arange(len(output), device=output.device) % 2)
            if self.work != "inference":
                (output / len(parts)).backward()
        if self.work != "inference":
            nn.utils.clip_grad_norm_(trainable(self.model).values(), 1.0)
            self.optimiser.step()
            self.optimiser.zero_grad()
        output.sum().item()  # Waits for a GPU.


class Baseline(Side):
    def __init__(self, work, folder, compiles=False, passes=1):
        compute, self.mask_id, self.passes = Compute.find("auto"), mask_id(folder), passes
        backbone = (ViltForMaskedLM if work == "dapt" else ViltModel).from_pretrained(folder)
        model = nn.ModuleDict({"backbone": backbone})
        if work != "dapt":
            unfreeze_bitfit(backbone.requires_grad_(False))
            model["head"] = nn.Linear(backbone.config.hidden_size, 2)
        # Compiled whole, its loop over the pictures would be compiled again for every batch.
        for module in model.modules() if compiles else ():
            if isinstance(module, GradientCheckpointingLayer):
                module.compile(dynamic=True)
        super().__init__(work, model.to(compute.device).train(work != "inference"), compute)

    def prepare(self, examples):
        return list(map(self._inputs, in_batches(examples, len(examples) // self.passes)))

    def _inputs(self, examples):
        if self.work != "dapt":
            return padded(examples, self.compute.device)
        corrupted, places = mask_words(examples, seeds(examples), 0.15, self.mask_id)
        inputs = padded(corrupted, self.compute.device)
        inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
        for row, (example, own) in enumerate(zip(examples, places, strict=True)):
            inputs["labels"][row, own] = torch.from_numpy(example["tokens"][own]).to(inputs["labels"])
        return inputs

    def output(self, inputs):
        output = self.model.backbone(**inputs)
        return output.loss if self.work == "dapt" else self.model.head(output.pooler_output)


class Memeray(Side):
    def __init__(self, work, folder, precision="auto", patch_drop=0.0):
        if work == "dapt":
            model = MaskedWords(MaskedVilt(folder), 0.15, mask_id(folder), patch_drop)
        else:
            model = Student(Vilt(folder), HeadShape("linear", 2), "bitfit", patch_drop)
        compute = Compute.find(precision)
        super().__init__(work, compute.place(model), compute)

    def prepare(self, examples):
        return in_batches(examples, self.model.rows_at_once(len(examples))) if self.work == "bitfit" else [examples]

    def output(self, examples):
        if self.work == "dapt":
            return self.model(Batch(np.arange(len(examples)), examples, seeds(examples), 0))["loss"].mean()
        return self.model(examples, seeds(examples) if self.work == "bitfit" else None)


SIDES = {
    "transformers": (Baseline, {}),
    "compiled": (Baseline, {"compiles": True}),
    "compiled-halves": (Baseline, {"compiles": True, "passes": 2}),
    "memeray": (Memeray, {}),
    "int8": (Memeray, {"precision": "int8"}),
    "patch-drop": (Memeray, {"patch_drop": 0.5}),
}


def changes_nothing(work, name):
    if name == "int8":
        return work == "dapt" or not Compute.find("int8").int8
    return (work, name) == ("inference", "patch-drop")


def serve(name, work, folder, pipe):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    keep_freed_memory()
    kind, options = SIDES[name]
    side = kind(work, folder, **options)
    pipe.send("ready")
    while examples := pipe.recv():
        parts = side.prepare(examples)
        start = time.perf_counter()
        side.step(parts)
        pipe.send(time.perf_counter() - start)
    on_gpu = side.compute.device.type == "cuda"
    pipe.send(torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)


def product_rate():
    """Operations a second."""
    compute = Compute.find("auto")
    side = 2048 if compute.device.type == "cpu" else 8192
    matrix, times = torch.randn(side, side, device=compute.device, dtype=compute.dtype), []
    for _ in range(6):
        start = time.perf_counter()
        F.linear(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / np.median(times[1:])


def operations(examples, config):
    """In the products that one forward pass needs: no padding, and only attention in the last block."""
    width, blocks = config.hidden_size, config.num_hidden_layers - 0.75
    tokens = np.array([len(own["tokens"]) + 1 + own["pixels"][..., 0].size // config.patch_size**2 for own in examples])
    return blocks * (tokens * 4 * width * (2 * width + config.intermediate_size + tokens)).sum()


def compare(work, names, folder, batches):
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for name in names:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(name, work, folder, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()

    def ask(message):
        return [pipe.send(message) or pipe.recv() for pipe in pipes]

    seconds, rates = map(np.array, zip(*((ask(batch), product_rate()) for batch in batches), strict=True))
    memory = np.array(ask(None)) / 2**30
    for process in processes:
        process.join()
    timed, config = seconds[WARM_UP_BATCHES:].T, ViltConfig.from_pretrained(folder)
    ideal = (WORKS[work] * np.array([operations(batch, config) for batch in batches]) / rates)[WARM_UP_BATCHES:]
    baseline = min((own for name, own in zip(names, timed, strict=True) if SIDES[name][0] is Baseline), key=np.median)
    for name, own, peak, total in zip(names, timed, memory, seconds.sum(0), strict=True):
        ratios, step = baseline / own, np.median(own)
        does_less = SIDES[name][0] is Memeray and SIDES[name][1]
        share = "" if does_less else f"{np.median(ideal / own):.0%} of {np.median(rates) / 1e9:.0f}"
        print(
            f"| {work} | {name} | {len(batches[0]) / step:.1f} "
            f"| {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) | {peak:.2f} "
            f"| {share} | {total - step * len(batches):.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--backbone", default="dandelin/vilt-b32-mlm")
    parser.add_argument("--batches", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    folder = find_pretrained(arguments.backbone, TRANSFORMERS, "--backbone").folder()
    source, preprocess = open_source(arguments.data), ViltPreprocessor(folder, 256)
    records = np.random.default_rng(arguments.seed).permutation(list(source.records()))
    examples = (preprocess(load_meme(source.files, record)) for record in records)
    with_words = (example for example in examples if example["maskable"].any())
    count = WARM_UP_BATCHES + arguments.batches
    batches = [list(itertools.islice(with_words, arguments.batch_size)) for _ in range(count)]

    print(f"{Compute.find('bf16').device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| work | side | memes/s | ratio (range) | peak GB | share of the GFLOP/s | warm-up, s |")
    print("|---" * 7 + "|")
    for work in arguments.work:
        compare(work, [name for name in arguments.sides if not changes_nothing(work, name)], folder, batches)


if __name__ == "__main__":
    main()
