"""ViLT's BitFit step, DAPT step and inference, against Transformers in bf16 with dynamic padding.

    python benchmarks/vilt_step.py --data HARMEME --backbone VILT_FOLDER

Each side runs in a process of its own, so that peak memory is its own, and the two take turns batch by batch.
Both get the same memes, masks, threads, allocator settings and fused AdamW. No timed batch was seen before.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from transformers import ViltForMaskedLM, ViltModel, logging

from memeray.data.preprocessing import ViltPreprocessor, mask_id
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.models.bitfit import trainable, unfreeze_bitfit
from memeray.models.compute import Compute
from memeray.models.hub import TRANSFORMERS, find_pretrained
from memeray.models.vilt import MaskedVilt, Vilt
from memeray.runtime.process import keep_freed_memory
from memeray.training.losses import masked_word_loss
from memeray.training.objectives import mask_words

WORKS = ("bitfit", "inference", "dapt")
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


class Side:
    """One side's model. `prepare` is not timed, which favours Transformers: memeray assembles its batch in `output`."""

    def __init__(self, work, folder, compute):
        self.work, self.compute = work, compute
        self.mask_id = mask_id(folder)
        self.model = nn.ModuleDict({"backbone": self.load(folder)})
        if work != "dapt":
            self.model.requires_grad_(False)
            unfreeze_bitfit(self.model)
            self.model["head"] = nn.Linear(self.model.backbone.config.hidden_size, 2)
        self.place()
        self.model.train(work != "inference")
        self.optimiser = torch.optim.AdamW(trainable(self.model).values(), lr=1e-5, fused=True)

    def step(self, batch):
        with self.compute.autocast(), torch.inference_mode(self.work == "inference"):
            output = self.output(batch)
        if self.work == "bitfit":
            output = F.cross_entropy(output.float(), torch.arange(len(output), device=output.device) % 2)
        if self.work != "inference":
            output.backward()
            nn.utils.clip_grad_norm_(trainable(self.model).values(), 1.0)
            self.optimiser.step()
            self.optimiser.zero_grad()
        output.sum().item()  # Waits for a GPU.

    def masked(self, examples):
        return mask_words(examples, np.arange(len(examples), dtype=np.uint64), 0.15, self.mask_id)


class Baseline(Side):
    def load(self, folder):
        return (ViltForMaskedLM if self.work == "dapt" else ViltModel).from_pretrained(folder)

    def place(self):
        self.model.to(self.compute.device)

    def prepare(self, examples):
        if self.work != "dapt":
            return padded(examples, self.compute.device)
        corrupted, places = self.masked(examples)
        inputs = padded(corrupted, self.compute.device)
        inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
        for row, (example, own) in enumerate(zip(examples, places, strict=True)):
            inputs["labels"][row, own] = torch.from_numpy(example["tokens"][own]).to(inputs["labels"])
        return inputs

    def output(self, inputs):
        output = self.model.backbone(**inputs)
        return output.loss if self.work == "dapt" else self.model.head(output.pooler_output)


class Memeray(Side):
    def load(self, folder):
        return (MaskedVilt if self.work == "dapt" else Vilt)(folder)

    def place(self):
        self.compute.place(self.model)

    def prepare(self, examples):
        return examples

    def output(self, examples):
        if self.work != "dapt":
            return self.model.head(self.model.backbone(examples))
        corrupted, places = self.masked(examples)
        words = [example["tokens"][own] for example, own in zip(examples, places, strict=True)]
        return masked_word_loss(self.model.backbone.word_logits(corrupted, places), words).mean()


def serve(side_class, work, folder, pipe):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    keep_freed_memory()
    compute = Compute.find("bf16")
    side = side_class(work, folder, compute)
    pipe.send("ready")
    while examples := pipe.recv():
        batch = side.prepare(examples)
        start = time.perf_counter()
        side.step(batch)
        pipe.send(time.perf_counter() - start)
    on_gpu = compute.device.type == "cuda"
    pipe.send(torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)


def compare(work, folder, batches):
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for side in (Baseline, Memeray):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(side, work, folder, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)

    for pipe in pipes:
        pipe.recv()

    def ask(message):
        return [pipe.send(message) or pipe.recv() for pipe in pipes]

    seconds = np.array([ask(batch) for batch in batches])
    memory = np.array(ask(None)) / 2**30
    for process in processes:
        process.join()
    timed = seconds[WARM_UP_BATCHES:]
    rates = len(batches[0]) / np.median(timed, axis=0)
    ratios = timed[:, 0] / timed[:, 1]
    print(
        f"| {work} | {rates[0]:.1f} | {rates[1]:.1f} "
        f"| {statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) "
        f"| {memory[0]:.2f} | {memory[1]:.2f} | {seconds[0, 1] - np.median(timed[:, 1]):.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--backbone", default="dandelin/vilt-b32-mlm")
    parser.add_argument("--batches", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=WORKS)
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
    print("| work | Transformers, memes/s | memeray, memes/s | ratio (range) | Transformers, GB | memeray, GB ", end="")
    print("| memeray's compile and warm-up, s |\n" + "|---" * 7 + "|")
    for work in arguments.work:
        compare(work, folder, batches)


if __name__ == "__main__":
    main()
