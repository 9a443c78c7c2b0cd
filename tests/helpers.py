"""Harmless data in the released layouts, and small runs that several tests share."""

import io
import json
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

from memeray.data.demo import WORDS
from memeray.data.rows import Meme

CHECKOUT = Path(__file__).parent.parent


def encoded(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def mixed_memes(count, seed=0):
    """Of every aspect ratio and caption length, some past the token limit."""
    generator = np.random.default_rng(seed)
    return [
        Meme(
            encoded(noise(*generator.integers(30, 90, size=2), seed=seed * 1000 + number)),
            " ".join(generator.choice(WORDS, generator.choice([1, 2, 2, 5, 9, 60]))),
        )
        for number in range(count)
    ]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def json_lines(entries):
    """With no final newline, as released."""
    return "\n".join(map(json.dumps, entries))


def hateful_memes(folder, splits, labelled=lambda split: True):
    """`splits` gives each split's ids."""
    files = {}
    for split, ids in splits.items():
        entries = []
        for number in ids:
            (meme,) = mixed_memes(1, seed=number)
            files[f"img/{number:05}.png"] = meme.image
            label = {"label": number % 2} if labelled(split) else {}
            entries.append({"id": number, "img": f"img/{number:05}.png", "text": meme.caption, **label})
        files[f"{split}.jsonl"] = json_lines(entries)
    return write_files(folder, files)


def mmhs(folder, splits):
    tweets, files = {}, {}
    for split, ids in splits.items():
        files[f"splits/{split}_ids.txt"] = "".join(f"{number}\n" for number in ids)
        for number in ids:
            (meme,) = mixed_memes(1, seed=number)
            tweets[str(number)] = {"tweet_text": f"{meme.caption} https://t.co/aB3dE", "labels": [0, 0, number % 6]}
            files[f"img_resized/{number}.jpg"] = meme.image
    return write_files(folder, files | {"MMHS150K_GT.json": json.dumps(tweets)})


def posts(count, seed, colours=("red", "green", "blue")):
    """Each is labelled with the colour that it names."""
    generator = np.random.default_rng(seed)
    fillers = ["a", "look", "at", "this", "circle", "square", "my", "monday"]
    return pd.DataFrame(
        {"text": " ".join(generator.permutation([colour, *generator.choice(fillers, 3 + n % 4)])), "label": colour}
        for n, colour in enumerate(generator.choice(colours, count))
    )


def labelled_rows(labels, validation):
    """The last `validation` rows validate."""
    ids = [str(number) for number in range(len(labels))]
    roles = ["train"] * (len(labels) - validation) + ["val"] * validation
    return pd.DataFrame({"split": roles, "id": ids, "fingerprint": ids, "label": labels, "role": roles})


def memory_feed(examples):
    return lambda batches: ([examples[number] for number in batch] for batch in batches)


def ask_children(question):
    """`question(process)` for each process below this one. Ray ends idle workers at any moment."""
    answers = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            answers[process] = question(process)
    return answers


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def memeray(*arguments, **options):
    command = [sys.executable, "-m", "memeray", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def with_deadline(process, seconds=400):
    """Or a test that reads a hung process's output would wait for ever."""
    timer = threading.Timer(seconds, lambda: process.poll() is None and process.kill())
    timer.daemon = True
    timer.start()
    return process


def printed(process):
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("\n") == 1, process.stdout
    return json.loads(process.stdout)
