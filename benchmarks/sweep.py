"""A sweep's search against the same trials as student jobs, one after another.

    python benchmarks/sweep.py --recipe siglip --data HARMEME --store STORE

The store should hold the soft labels and the student's inputs, and neither this sweep nor its trials' students.
Both sides are timed as whole processes, start-up included.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time


def timed(*arguments: str) -> tuple[dict, float, float]:
    """What the command printed, and when it started and ended."""
    started = time.time()
    command = [sys.executable, "-m", "memeray", *arguments, "--json"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1]), started, time.time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--space", default="paper")
    parser.add_argument("--trials", default="16")
    parser.add_argument("--sample", type=int, default=2, help="trials to time as student jobs")
    options, shared = parser.parse_known_args()

    sweep, started, ended = timed("sweep", "--space", options.space, "--trials", options.trials, *shared)
    trials = sweep["trials"]
    if min(trial["ended_at"] for trial in trials) < started:
        sys.exit("The store already held some of these trials. Use another store, or another seed.")
    search = max(trial["ended_at"] for trial in trials) - started
    print(sweep["answer"], f"search: {search:.0f} s; whole sweep: {ended - started:.0f} s", sep="\n", flush=True)

    # The winner's student is in the store by now, and would take no time.
    others = [trial for trial in trials[1:] if trial["name"] != sweep["winner"] and trial["val_auroc"]]
    seconds = []
    for trial in random.Random(0).sample(others, options.sample):
        student, started, ended = timed("student", *shared, *(f"{key}={own}" for key, own in trial["settings"].items()))
        seconds.append(ended - started)
        aurocs = f"{student['metrics']['val']['auroc']:.4f}, against {trial['val_auroc']:.4f} ({trial['state']})"
        print(f"{trial['name']} as a student job: {seconds[-1]:.0f} s; validation AUROC {aurocs}", flush=True)
    sequential = statistics.mean(seconds) * len(trials)
    print(f"{len(trials)} student jobs: {sequential:.0f} s; the search takes {search / sequential:.2f} of that")


if __name__ == "__main__":
    main()
