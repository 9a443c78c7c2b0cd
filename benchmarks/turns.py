"""Whole commands, timed side by side on a machine whose speed drifts.

One runs for a few seconds while the others are suspended, with all their processes. Each has a clock of its own.
"""

import os
import subprocess
import threading
import time
from contextlib import suppress

import psutil

SECONDS_A_TURN = 3
# What memeray sets in its own workers.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def family(process):
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def for_each(processes, action):
    """Ray's workers come and go."""
    answers = []
    for process in processes:
        with suppress(psutil.Error):
            answers.append(action(process))
    return answers


def end_family(process):
    for_each(family(process), psutil.Process.kill)


def memory(processes):
    """Their proportional set size, in GB."""
    return sum(for_each(processes, lambda process: process.memory_full_info().pss)) / 1e9


class Runner:
    def __init__(self, command, cluster=None):
        """`cluster` is the process under which a submitted job runs."""
        self.command, self.cluster, self.process = list(map(str, command)), cluster, None
        self.seconds, self.peak, self.lines = 0.0, 0.0, []
        self.resumed, self.is_done = None, False

    def take_turn(self):
        self.resumed = time.monotonic()
        self._resume() if self.process else self._start()
        # Memory is read between turns, so a brief command needs shorter ones.
        with suppress(psutil.TimeoutExpired):
            self.process.wait(min(SECONDS_A_TURN, 1 + self.seconds / 5))
            self.is_done = True
        for_each(self._processes(), psutil.Process.suspend)
        self.seconds, self.resumed = self._clock(), None
        self.peak = max(self.peak, memory(self._processes()))
        if self.is_done:
            self._resume()
            self.reader.join()
            if self.process.wait():
                raise RuntimeError("".join([" ".join(self.command), " failed:\n", *(own for _, own in self.lines)]))

    def stop(self):
        if self.process and not self.is_done:
            end_family(self.process)
            self._resume()
        self.is_done = True

    def _start(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = psutil.Popen(self.command, env=os.environ | ALLOCATOR, **pipes)
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.lines.append((self._clock(), line))

    def _clock(self):
        resumed = self.resumed
        return self.seconds + (time.monotonic() - resumed if resumed else 0)

    def _resume(self):
        for_each(self._processes(), psutil.Process.resume)

    def _processes(self):
        return family(self.process) + (family(self.cluster) if self.cluster else [])


def take_turns(runners, after_each_round=lambda: None):
    try:
        while waiting := [runner for runner in runners if not runner.is_done]:
            for runner in waiting:
                runner.take_turn()
            after_each_round()
    finally:
        for runner in runners:
            runner.stop()
