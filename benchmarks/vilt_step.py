"""ViLT's BitFit step, DAPT step and inference, against Transformers with dynamic padding.

    python benchmarks/vilt_step.py --data HARMEME --backbone VILT_FOLDER

Each side runs in a process of its own, so that peak memory is its own, and they take turns: of one batch on a CPU, and
of ten on a GPU. All get the same memes, masks, threads, allocator settings and fused AdamW. No timed batch was seen
before. Ratios are to the quickest of Transformers' sides. It uses a GPU where there is one, and bf16 where there are
instructions for it. Every side at once needs about 25 GB.
"""

import argparse
import functools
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
WARM_UP_TURNS = 2
ON_GPU = torch.cuda.is_available()
BATCHES_A_TURN = 10 if ON_GPU else 1


def padded(examples, device):
    """What ViLT's processor gives with `padding=True`."""
    tokens = [torch.from_numpy(example["tokens"]).long() for example in examples]
    height, width = np.max([example["pixels"].shape[:2] for example in examples], axis=0)
    pixels = torch.zeros(len(examples), 3, height, width, device=device)
    pixel_mask = torch.zeros(len(examples), height, width, dtype=torch.long, device=device)
    for row, example in enumerate(examples):
        own_height, own_width, _ = example["pixels"].shape
        own = torch.from_numpy(example["pixels"]).to(device)
        pixels[row, :, :own_height, :own_width] = own.permute(2, 0, 1) / 127.5 - 1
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
        self.parameters = list(trainable(model).values())
        self.optimiser = torch.optim.AdamW(self.parameters, lr=1e-5, fused=True)

    def step(self, parts):
        for part in parts:
            with self.compute.autocast(), torch.inference_mode(self.work == "inference"):
                output = self.output(part)
            if self.work == "bitfit":
                output = F.cross_entropy(output.float(), torch.arange(len(output), device=output.device) % 2)
            if self.work != "inference":
                (output / len(parts)).backward()
        if self.work != "inference":
            nn.utils.clip_grad_norm_(self.parameters, 1.0)
            self.optimiser.step()
            self.optimiser.zero_grad()


class Baseline(Side):
    def __init__(self, work, folder, compiles=False, records=False, passes=1):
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
        if records:
            backbone.base_model.encoder.compile(dynamic=True, mode="reduce-overhead")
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
        torch.compiler.cudagraph_mark_step_begin()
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
    "cuda-graphs": (Baseline, {"records": True}),
    "memeray": (Memeray, {}),
    "int8": (Memeray, {"precision": "int8"}),
    "patch-drop": (Memeray, {"patch_drop": 0.5}),
}


def changes_nothing(work, name):
    if name == "int8":
        return work == "dapt" or not Compute.find("int8").int8
    return (work, name) == ("inference", "patch-drop") or (name == "cuda-graphs" and not ON_GPU)


def serve(name, work, folder, pipe):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    keep_freed_memory()
    kind, options = SIDES[name]
    side = kind(work, folder, **options)
    pipe.send("ready")
    waiting = 0
    while turn := pipe.recv():
        held = torch.cuda.memory_allocated()
        prepared = list(map(side.prepare, turn))
        waiting = max(waiting, (torch.cuda.memory_allocated() - held) * (1 - 1 / len(turn)))
        start = clock()
        for parts in prepared:
            side.step(parts)
        pipe.send(clock() - start)
        del prepared
    # What CUDA graphs hold counts as reserved, not as allocated. A turn's later batches would not be on the GPU yet.
    peak = torch.cuda.max_memory_reserved() - waiting
    pipe.send(peak if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)


def clock():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def product_rate():
    """Operations a second."""
    compute = Compute.find("auto")
    side = 2048 if compute.device.type == "cpu" else 8192
    matrix, times = torch.randn(side, side, device=compute.device, dtype=compute.dtype), []
    for _ in range(6):
        start = clock()
        F.linear(matrix, matrix)
        times.append(clock() - start)
    return 2 * side**3 / np.median(times[1:])


def operations(examples, config):
    """In the products that one forward pass needs: no padding, and only attention in the last block."""
    width, blocks = config.hidden_size, config.num_hidden_layers - 0.75
    tokens = np.array([len(own["tokens"]) + 1 + own["pixels"][..., 0].size // config.patch_size**2 for own in examples])
    return blocks * (tokens * 4 * width * (2 * width + config.intermediate_size + tokens)).sum()


def compare(work, names, folder, turns):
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

    seconds, rates = map(np.array, zip(*((ask(turn), product_rate()) for turn in turns), strict=True))
    memory = np.array(ask(None)) / 2**30
    for process in processes:
        process.join()
    timed, config = seconds[WARM_UP_TURNS:].T, ViltConfig.from_pretrained(folder)
    needed = np.array([sum(operations(batch, config) for batch in turn) for turn in turns])
    ideal = (WORKS[work] * needed / rates)[WARM_UP_TURNS:]
    baseline = min((own for name, own in zip(names, timed, strict=True) if SIDES[name][0] is Baseline), key=np.median)
    for name, own, peak, total in zip(names, timed, memory, seconds.sum(0), strict=True):
        ratios, step = baseline / own, np.median(own)
        does_less = SIDES[name][0] is Memeray and SIDES[name][1]
        share = "" if does_less else f"{np.median(ideal / own):.0%} of {np.median(rates) / 1e9:.0f}"
        print(
            f"| {work} | {name} | {sum(map(len, turns[0])) / step:.1f} "
            f"| {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) | {peak:.2f} "
            f"| {share} | {total - step * len(turns):.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--backbone", default="dandelin/vilt-b32-mlm")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    folder = find_pretrained(arguments.backbone, TRANSFORMERS, "--backbone").folder()
    source, preprocess = open_source(arguments.data), ViltPreprocessor(folder, 256)
    records, generator = list(source.records()), np.random.default_rng(arguments.seed)
    example = functools.cache(lambda number: preprocess(load_meme(source.files, records[number])))
    # Past the data's size its memes come again, in other batches.
    examples = (example(number) for _ in itertools.count() for number in generator.permutation(len(records)))
    with_words = (own for own in examples if own["maskable"].any())
    count = (WARM_UP_TURNS + arguments.turns) * BATCHES_A_TURN
    batches = [list(itertools.islice(with_words, arguments.batch_size)) for _ in range(count)]

    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| work | side | memes/s | ratio (range) | peak GB | share of the GFLOP/s | warm-up, s |")
    print("|---" * 7 + "|")
    for work in arguments.work:
        names = [name for name in arguments.sides if not changes_nothing(work, name)]
        compare(work, names, folder, in_batches(batches, BATCHES_A_TURN))


if __name__ == "__main__":
    main()
