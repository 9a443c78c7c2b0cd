"""A stage as a whole process, from files to result on an empty store, against the script that would be written instead.

    python benchmarks/jobs.py siglip --data HARMEME --also 'student.top_blocks=0 distill.weight=0'
    python benchmarks/jobs.py vilt --data HARMEME --vilt VILT_FOLDER --rows 256 --rounds 3 --job

The scripts are in baselines/. They are handed the rows ready parsed, in memeray's own roles. With one round the sides
take turns every few seconds; with more, they alternate whole, and the ratio is the median. Models should be downloaded.
"""

import argparse
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from turns import ALLOCATOR, Runner, end_family, take_turns

from memeray.config.settings import Data
from memeray.data.recognise import open_source
from memeray.data.roles import HELD_OUT, assign_roles
from memeray.data.source import load_meme

HERE, PROGRAMS = Path(__file__).resolve().parent, Path(sys.executable).parent
AS_GOOD_WITHIN = 0.005


@dataclass(frozen=True)
class Work:
    memeray: str
    baseline: str
    quality: str | None = None
    """The held-out figure that the baseline must reach. Neither side's scoring of those rows is timed."""


WORKS = {
    "ingest": Work("ingest student.backbone={vilt}", "ingest.py"),
    "dapt": Work("dapt student.backbone={vilt} dapt.epochs=1", "trainer.py dapt --backbone {vilt} --epochs 1"),
    "vilt": Work(
        "student student.backbone={vilt} student.epochs=3 dapt.epochs=0 distill.weight=0",
        "trainer.py vilt --backbone {vilt} --epochs 3",
    ),
    "teacher": Work("soft-labels --recipe siglip", "teacher.py"),
    "siglip": Work("run --recipe siglip", "clip_bitfit.py --epochs 4", "auroc"),
    "text": Work("run --recipe text", "trainer.py text --backbone intfloat/e5-small-v2 --epochs 1", "accuracy"),
    "predict": Work("predict --model {model} --out {store}/scores.csv", "clip_scores.py --backbone {model}/backbone"),
}


def rows_with_roles(source):
    rows = []
    for record in source.records():
        meme = load_meme(source.files, record)
        own = {"split": record.split, "label": record.label, "fingerprint": meme.fingerprint, "text": meme.text}
        rows.append(own | ({"image": record.image_file} if meme.image else {}))
    rows = assign_roles(pd.DataFrame(rows), Data())
    return rows.assign(split=rows.pop("role").replace(HELD_OUT, "test")).drop(columns="fingerprint")


def resized(rows, count, seed):
    """Past the data's own size its rows come again, under other captions."""
    rounds, places = np.divmod(np.arange(count), len(rows))
    rows = rows.sample(frac=1, random_state=seed).iloc[places]
    return rows.assign(text=rows["text"] + [f" {own}" * bool(own) for own in rounds])


def drawn(rows, count, held_out, seed):
    if not held_out:
        return resized(rows, count, seed)
    is_test = rows["split"] == "test"
    return pd.concat([resized(rows[~is_test], count, seed), rows[is_test].sample(held_out, random_state=seed)])


@contextmanager
def ray_head():
    """Its process, and the words that submit a job to it."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, dashboard = one.getsockname()[1], other.getsockname()[1]
    command = [PROGRAMS / "ray", "start", "--head", "--block", "--disable-usage-stats", "--node-ip-address=127.0.0.1"]
    command += [f"--port={port}", f"--dashboard-port={dashboard}"]
    settings = os.environ | ALLOCATOR | {"PYTHONUNBUFFERED": "1"}
    head = psutil.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        if not any("Ray runtime started" in line for line in head.stdout):
            sys.exit("Ray did not start.")
        yield head, [PROGRAMS / "ray", "job", "submit", f"--address=http://127.0.0.1:{dashboard}", "--"]
    finally:
        end_family(head)


def printed(runner):
    return [(seconds, json.loads(line)) for seconds, line in runner.lines if line.startswith('{"')]


def outcome(runner, quality):
    """memeray's seconds, and its quality."""
    if not quality:
        return runner.seconds, None
    trained = next(seconds for seconds, line in runner.lines if line.startswith("evaluate: started"))
    return trained, printed(runner)[-1][1]["metrics"][HELD_OUT][quality]


def epochs(baseline, quality):
    """Its seconds and quality after each."""
    untimed, found = 0.0, []
    for (began, _), (ended, figures) in zip(printed(baseline)[::2], printed(baseline)[1::2], strict=False):
        found.append((began - untimed, figures[quality]))
        untimed += ended - began
    return found


def as_good(baseline, quality, target):
    return next((epoch for epoch in epochs(baseline, quality) if epoch[1] >= target - AS_GOOD_WITHIN), None)


def run_round(work, baseline, sides, in_turns):
    """For each side: the baseline's seconds, quality and GB, and its own."""

    def stop_when_as_good():
        if work.quality and all(side.is_done for side in sides.values()):
            best = max(outcome(side, work.quality)[1] for side in sides.values())
            if as_good(baseline, work.quality, best):
                baseline.stop()

    everyone = [*sides.values(), baseline]
    for group in [everyone] if in_turns else [[runner] for runner in everyone]:
        take_turns(group, stop_when_as_good)
    figures = {}
    for name, side in sides.items():
        ours, theirs = outcome(side, work.quality), (baseline.seconds, None)
        if work.quality:
            theirs = as_good(baseline, work.quality, ours[1]) or epochs(baseline, work.quality)[-1]
        figures[name] = (*theirs, baseline.peak), (*ours, side.peak)
    return figures


def show(name, rounds):
    def described(runs):
        seconds, qualities, peaks = zip(*runs, strict=True)
        return f"{statistics.median(seconds):.1f} s, {max(peaks):.2f} GB" + (
            f", {statistics.median(qualities):.4f}" if qualities[0] else ""
        )

    ratios = sorted(theirs[0] / ours[0] for theirs, ours in rounds)
    theirs, ours = map(described, zip(*rounds, strict=True))
    spread = f" ({ratios[0]:.2f} to {ratios[-1]:.2f})" * (len(ratios) > 1)
    is_behind = any(theirs[1] and theirs[1] < ours[1] - AS_GOOD_WITHIN for theirs, ours in rounds)
    note = ", though the baseline never got as good" * is_behind
    print(f"{name}: {ours}; baseline: {theirs}; ratio {statistics.median(ratios):.2f}{spread}{note}")


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--data", required=True, type=os.path.abspath, help="a folder, with two classes")
    parser.add_argument("--vilt", default="dandelin/vilt-b32-mlm")
    parser.add_argument("--model", help="for predict: the folder of a `siglip` student")
    parser.add_argument("--rows", type=int, help="draw this many")
    parser.add_argument("--held-out", type=int, help="and this many held-out rows, in place of their share")
    parser.add_argument("--seed", type=int, default=0, help="of that draw")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--also", action="append", default=[], help="settings for one more side")
    parser.add_argument("--job", action="store_true", help="also as a job, on a Ray head that is running already")
    parser.add_argument("--compile", action="store_true", help="the baseline's blocks")
    parser.add_argument("--epochs", type=int, help="for siglip and text: every side's, in place of its own")
    parser.add_argument("--logs", type=Path, help="a file for what every side printed, with its times")
    return parser.parse_args()


def main():
    arguments = parse()
    work, source, results = WORKS[arguments.work], open_source(arguments.data), []
    with tempfile.TemporaryDirectory() as scratch, ray_head() if arguments.job else nullcontext() as cluster:
        table, rows = Path(scratch, "rows.jsonl"), rows_with_roles(source)
        rows = drawn(rows, arguments.rows, arguments.held_out, arguments.seed) if arguments.rows else rows
        rows.to_json(table, orient="records", lines=True)
        data = [table, *[f"data.images={source.files}"] * ("image" in rows)] if arguments.rows else [arguments.data]

        def words(template, folder):
            return [word.format(store=folder, **vars(arguments)) for word in template.split()]

        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory(dir=scratch) as outputs:
                folders = (Path(outputs, str(number)) for number in itertools.count())

                def ours(settings="", folders=folders):
                    length = f"student.epochs={arguments.epochs} student.max_steps=null" * bool(arguments.epochs)
                    command = words(f"{work.memeray} {length} {settings} --json --store {{store}}", next(folders))
                    return [sys.executable, "-m", "memeray", *command, "--data", *data]

                sides = {own or "command": Runner(ours(own)) for own in ["", *arguments.also]}
                sides |= {"Ray job": Runner([*cluster[1], *ours()], cluster[0])} if cluster else {}
                script, *options = words(work.baseline, None)
                options += ["--compile"] * arguments.compile + ["--epochs", arguments.epochs] * bool(arguments.epochs)
                places = ["--rows", table, "--images", source.files, "--out", next(folders)]
                baseline = Runner([sys.executable, HERE / "baselines" / script, *options, *places])
                results.append(run_round(work, baseline, sides, in_turns=arguments.rounds == 1 and not cluster))
    print(f"{arguments.work}, {len(rows):,} rows")
    for name in sides:
        show(name, [own[name] for own in results])
    if arguments.logs:
        everyone = (sides | {"baseline": baseline}).items()
        arguments.logs.write_text(
            "".join(f"{name} {at:.1f} {line}" for name, own in everyone for at, line in own.lines)
        )


if __name__ == "__main__":
    main()
