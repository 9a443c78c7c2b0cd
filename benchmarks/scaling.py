"""Time and memory against the number of rows, from MinIO through ingest, soft labels and an epoch of DAPT.

    python benchmarks/scaling.py s3://BUCKET/scaling --rows 15000 150000

It draws harmless memes in the MMHS150K layout, and uses tiny models, so that what is measured is the plumbing. The
bucket must be in MinIO, which can unpack an uploaded tar. Memory is the proportional set size of the command and all
of Ray's processes, sampled every few seconds.
"""

import argparse
import io
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import boto3
import numpy as np
import psutil
from turns import family, memory

from memeray.data.demo import WORDS, draw_meme
from memeray.models.demo import write_small_clip, write_small_vilt

_PICTURES = 1000


def dataset_files(rows: int) -> Iterator[tuple[str, bytes]]:
    generator = np.random.default_rng(0)
    drawn = [draw_meme(generator) for _ in range(_PICTURES)]
    ids, tweets = [str(10**18 + number) for number in range(rows)], {}
    for number, tweet in enumerate(ids):
        picture, caption, label = drawn[number % _PICTURES]
        tweets[tweet] = {"tweet_text": f"{caption} {number}", "labels": [label] * 3}
        yield f"img_resized/{tweet}.jpg", picture
        if number % 5 < 2:
            yield f"img_txt/{tweet}.json", json.dumps({"img_text": caption}).encode()
    yield "MMHS150K_GT.json", json.dumps(tweets).encode()
    # MMHS150K's own proportions.
    for split, own in zip(("val", "test", "train"), np.split(ids, [rows // 30, rows // 10]), strict=True):
        yield f"splits/{split}_ids.txt", "\n".join(own).encode()


def upload(uri: str, rows: int) -> None:
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    client, files = boto3.client("s3"), dataset_files(rows)
    if client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/splits/train")["KeyCount"]:
        return
    while some := list(islice(files, 5000)):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, content in some:
                entry = tarfile.TarInfo(f"{prefix}/{name}")
                entry.size, entry.mtime = len(content), int(time.time())
                tar.addfile(entry, io.BytesIO(content))
        unpack = {"snowball-auto-extract": "true"}
        client.put_object(Bucket=bucket, Key=f"{prefix}.tar", Body=archive.getvalue(), Metadata=unpack)


def measure(*arguments: str) -> tuple[float, float, float]:
    """Seconds, and the peak GB of all the processes and of the driver."""
    started, peaks = time.monotonic(), np.zeros(2)
    driver = psutil.Popen([sys.executable, "-m", "memeray", *arguments], stdout=subprocess.DEVNULL)
    while True:
        peaks = np.maximum(peaks, [memory(family(driver)), memory([driver])])
        with suppress(psutil.TimeoutExpired):
            if driver.wait(3):
                sys.exit(f"memeray {arguments[0]} failed.")
            return time.monotonic() - started, *peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", help="for the data and the stores")
    parser.add_argument("--rows", type=int, nargs=2, default=[15_000, 150_000])
    options = parser.parse_args()

    totals = []
    with tempfile.TemporaryDirectory() as models:
        write_small_vilt(Path(models, "vilt"), WORDS, width=32, blocks=1)
        write_small_clip(Path(models, "clip"), WORDS, width=16)
        settings = [f"student.backbone={models}/vilt", "student.short_side=32", "dapt.epochs=1", "precision=float32"]
        settings += [f"teacher.backbone={models}/clip", "teacher.text_encoder=null", "teacher.epochs=1"]
        for rows in options.rows:
            upload(data := f"{options.prefix}/data-{rows}", rows)
            store, figures = f"{options.prefix}/store-{rows}-{time.time_ns()}", []
            for command in ("ingest", "soft-labels", "dapt"):
                figures.append(measure(command, "--data", data, "--store", store, *settings))
                print(
                    f"{rows:,} rows, {command}:",
                    "{:.0f} s, {:.2f} GB, driver {:.2f} GB".format(*figures[-1]),
                    flush=True,
                )
            totals.append([np.sum(figures, axis=0)[0], *np.max(figures, axis=0)[1:]])
    print("time × {:.2f}, memory × {:.2f}, the driver's × {:.2f}".format(*np.divide(totals[1], totals[0])))


if __name__ == "__main__":
    main()
