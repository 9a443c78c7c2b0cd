"""An exported student on ONNX Runtime."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from memeray.data.preprocessing import Example
from memeray.errors import UserError


def graph_inputs(example: Example) -> dict[str, np.ndarray]:
    """For a batch of one."""
    tokens = example["tokens"].astype(np.int64)[None]
    pixels = {"pixels": example["pixels"][None]} if "pixels" in example else {}
    return {"tokens": tokens, "mask": np.ones_like(tokens)} | pixels


def _cores() -> int:
    """Those that this process may use. A Ray worker is told its share by the variable."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("OMP_NUM_THREADS") or allowed)


class OnnxScorer:
    """Each meme runs alone. Nothing is padded, and int8's scales, taken over a batch, cannot carry one into another."""

    def __init__(self, graph: Path) -> None:
        self.graph, self.cores = graph, _cores()

    def __call__(self, examples: list[Example]) -> np.ndarray:
        if len(examples) < self.cores or self.cores == 1:
            return np.concatenate([run_graph(self._on_every_core, example)[0] for example in examples])
        session = self._on_one_core
        with ThreadPoolExecutor(self.cores) as cores:
            return np.concatenate(list(cores.map(lambda example: run_graph(session, example)[0], examples)))

    @cached_property
    def _on_every_core(self) -> Any:
        return self._session(self.cores)

    @cached_property
    def _on_one_core(self) -> Any:
        """A meme on each core keeps them busier than all of them on one meme."""
        return self._session(1)

    def _session(self, threads: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # Its plans are kept for each shape of input, of which memes have thousands.
        options.enable_mem_pattern = False
        try:
            return onnxruntime.InferenceSession(self.graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            raise UserError(f"Cannot load {self.graph} ({str(error)[:200]}). Copy the whole folder again.") from None


def run_graph(session: Any, example: Example) -> list[np.ndarray]:
    inputs = graph_inputs(example)
    return session.run(None, {own.name: inputs[own.name] for own in session.get_inputs()})
