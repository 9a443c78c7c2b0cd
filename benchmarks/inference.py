"""From picture files to scores: a model in Python, exported and served, against its own library and its preprocessing.

    python benchmarks/inference.py --data HARMEME --model SAVED_MODEL --exported INT8_EXPORT --served models:/NAME/1

The sides take turns on each batch, on the same cores. The baseline runs in bf16 where the CPU has instructions for it.
Elsewhere bf16 is emulated and far slower, so float32 is the one to beat, and bf16 is timed on a few memes only.
"""

import argparse
import base64
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import serving
import torch
from PIL import Image

import memeray
from memeray.data.recognise import open_source
from memeray.inference.saved import BACKBONE, Description
from memeray.models.compute import Compute
from memeray.runtime.process import keep_freed_memory
from memeray.store import default_store
from memeray.store.location import Location


def stock_vilt(folder, side):
    from transformers import AutoTokenizer, ViltImageProcessor, ViltModel, ViltProcessor

    model = ViltModel.from_pretrained(folder)
    processor = ViltProcessor(ViltImageProcessor(size={"shortest_edge": side}), AutoTokenizer.from_pretrained(folder))

    def features(pictures, texts):
        inputs = processor(pictures, texts, padding=True, truncation=True, max_length=40, return_tensors="pt")
        return model(**inputs).pooler_output

    return model, features


def stock_clip(folder, side):
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", force_image_size=side)
    tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")

    def features(pictures, texts):
        return model.encode_image(torch.stack(list(map(transform, pictures)))), model.encode_text(tokenizer(texts))

    return model.eval(), features


def baseline(model, dtype):
    """Without the head, and with its weights cast once, both of which favour it."""
    encoder = Description.read(Location.parse(model)).encoder
    load = stock_vilt if encoder.architecture == "vilt" else stock_clip
    stock, features = load(Path(model, BACKBONE), encoder.short_side)
    stock.to(dtype)

    def score(posts):
        with ThreadPoolExecutor(4) as decoders:
            pictures = list(decoders.map(lambda post: Image.open(post[0]).convert("RGB"), posts))
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return features(pictures, [text for _, text in posts])

    return score


def ours(model, **options):
    detector = memeray.load(model, **options)
    return lambda posts: detector.predict([memeray.Meme(file.read_bytes(), text) for file, text in posts])


def client(address):
    def score(posts):
        rows = ({"image": base64.b64encode(file.read_bytes()).decode(), "text": text} for file, text in posts)
        assert not serving.post(address, serving.body(*rows))["error"]

    return score


def seconds(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--data", "--model", "--exported"):
        parser.add_argument(name, required=True)
    parser.add_argument("--served", help="the same model in the registry")
    parser.add_argument("--store", default=default_store())
    parser.add_argument("--batches", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    keep_freed_memory()
    with serving.served(arguments.served, arguments.store) if arguments.served else nullcontext() as server:
        compare(arguments, {"memeray, served": client(server[0])} if server else {})


def compare(arguments, served):
    source, dtype = open_source(arguments.data), Compute.find("auto", torch.device("cpu")).dtype
    posts = ((Path(str(source.files), own.image_file), own.caption) for own in source.records() if own.split == "train")
    sides = {f"baseline, {dtype}": baseline(arguments.model, dtype)}
    sides["memeray"] = ours(arguments.model)
    if Compute.find("int8").int8:
        sides["memeray, int8"] = ours(arguments.model, precision="int8")
    sides |= {"memeray, exported": ours(arguments.exported)} | served

    for size, rounds in ((arguments.batch_size, arguments.batches), (1, 15)):
        batches = [[next(posts) for _ in range(own)] for own in [min(size, 4)] + [size] * rounds]
        times = [[seconds(side, batch) for side in sides.values()] for batch in batches][1:]
        for name, own in zip(sides, zip(*times, strict=True), strict=True):
            ratios = sorted(turn[0] / one for turn, one in zip(times, own, strict=True))
            speed = f"{size / statistics.median(own):.1f} memes/s, {1000 * statistics.median(own):.0f} ms"
            print(
                f"batch {size}, {name}: {speed}, {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )
    if dtype != torch.bfloat16:
        emulated = seconds(baseline(arguments.model, torch.bfloat16), batches[1] + batches[2])
        print(f"baseline, emulated bf16: {2 / emulated:.2f} memes/s")

    file, text = next(posts)
    commands = {
        "--help": ["--help"],
        "predict": ["predict", "--model", arguments.exported, "--image", file, "--text", text],
    }
    for name, words in commands.items():
        command = [sys.executable, "-m", "memeray", *words]
        starts = sorted(seconds(subprocess.run, command, check=True, capture_output=True) for _ in range(5))
        print(f"a new process, {name}: {starts[2]:.2f} s ({starts[0]:.2f} to {starts[-1]:.2f})")


if __name__ == "__main__":
    main()
