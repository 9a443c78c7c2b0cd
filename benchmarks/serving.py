"""Many clients against `mlflow models serve` on loopback, with one request in ten a bad one.

    python benchmarks/serving.py --model models:/memeray-demo@challenger --store STORE --data DEMO_MEMES

Every answer is compared with the Python interface's. Memory is the server's processes' proportional set size.
"""

import argparse
import base64
import itertools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from turns import end_family, family, memory

import memeray
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.store import default_store
from memeray.store.location import Location
from memeray.tracking.tracker import Tracker


def body(*rows):
    return json.dumps({"dataframe_records": rows}).encode()


@contextmanager
def served(model, store):
    """The server's address, and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, programs = f"http://127.0.0.1:{port}", Path(sys.executable).parent
    settings = {"MLFLOW_TRACKING_URI": Tracker(Location.parse(store), "").uri}
    command = [programs / "mlflow", "models", "serve", "-m", model, "-p", str(port), "--env-manager", "local"]
    environment = os.environ | settings | {"PATH": f"{programs}:{os.environ['PATH']}"}
    server = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{address}/ping"):
                break
            time.sleep(0.5)
        yield address, server
    finally:
        end_family(server)


def post(address, content):
    request = urllib.request.Request(f"{address}/invocations", content, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=120) as answer:
            return json.load(answer)["predictions"][0]
    except urllib.error.HTTPError as error:
        return error.code


def is_right(answer, expected):
    """`expected` is a prediction, or what a bad request should get: a row with an error, or a status."""
    if isinstance(expected, int) or isinstance(answer, int):
        return answer == expected
    if expected == "error":
        return bool(answer["error"]) and answer["probability"] is None and answer["label"] is None
    return answer["label"] == expected.label and abs(answer["probability"] - expected.probability) < 1e-4


def cases(arguments):
    source = open_source(arguments.data)
    memes = [load_meme(source.files, record) for record in itertools.islice(source.records(), 1000)]
    rows = [{"image": base64.b64encode(meme.image).decode(), "text": meme.text} for meme in memes]
    expected = memeray.load(arguments.model, store=arguments.store).predict(memes)
    good = itertools.cycle(zip(map(body, rows), expected, strict=True))
    changes = ({"image": "a.png!"}, {"image": rows[0]["image"][:200]}, {"image": None, "text": ""}, {"text": [1]})
    refused = (b'{"dataframe_records": [', body({"caption": "hello"}), body(*[{"image": None, "text": "a"}] * 300))
    bad = itertools.cycle([*((body(rows[0] | own), "error") for own in changes), *((own, 400) for own in refused)])
    return [next(good if number % 10 else bad) for number in range(arguments.requests)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--store", default=default_store())
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=16)
    arguments = parser.parse_args()
    planned = cases(arguments)

    def timed(case):
        started, answer = time.perf_counter(), post(address, case[0])
        return time.perf_counter() - started, is_right(answer, case[1])

    with served(arguments.model, arguments.store) as (address, server):
        results, sizes = [], []
        started, tenth = time.perf_counter(), len(planned) // 10
        with ThreadPoolExecutor(arguments.clients) as clients:
            for number, result in enumerate(clients.map(timed, planned), start=1):
                results.append(result)
                if not number % tenth:
                    sizes.append(round(1000 * memory(family(server))))
        rate = len(planned) / (time.perf_counter() - started)
        alone = [timed(case)[0] for case in planned[:200]]
    latencies, right = zip(*results, strict=True)
    print(f"{len(right):,} requests, {len(right) - sum(right)} wrong answers, {rate:.0f} a second")
    for clients, own in ((arguments.clients, latencies), (1, alone)):
        print(f"{clients} clients, ms at 50, 95 and 99%:", np.round(1000 * np.percentile(own, [50, 95, 99])).tolist())
    print("MB after each tenth:", sizes)


if __name__ == "__main__":
    main()
