"""A stack of blocks as CUDA graphs. A batch's kernels are so brief that a GPU would wait for Python to launch each."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memeray.models.attention import Packing

# A graph has fixed sizes, so a batch's are rounded up. Past the most tokens, launches no longer matter.
_TOKENS_IN_STEPS_OF, _MOST_TOKENS = 128, 8192
_SEQUENCES_IN_STEPS_OF = 16
_recording = threading.Lock()

Block = Callable[[nn.Module, Tensor, Packing], Tensor]


class Blocks(nn.Module):
    def __init__(self, blocks: nn.ModuleList, run: Block) -> None:
        super().__init__()
        self.blocks, self.run = blocks, run

    def forward(self, hidden: Tensor, packing: Packing) -> Tensor:
        for block in self.blocks:
            hidden = self.run(block, hidden, packing)
        return hidden


class Replay:
    """Records `blocks` once for each size, in bf16. From then on their parameters may change only in place.

    All recordings work in the same memory, so what they give is copied, and only one may await its backward pass.
    """

    def __init__(self, blocks: Blocks, width: int) -> None:
        self.blocks = blocks
        self.tuned = {name: parameter for name, parameter in blocks.named_parameters() if parameter.requires_grad}
        self.sizes = [parameter.numel() for parameter in self.tuned.values()]
        with torch.inference_mode(False), torch.device("cuda"):
            # The backward pass both takes and leaves its gradient in `outputs`.
            self.inputs, self.outputs = torch.empty(_MOST_TOKENS, width), torch.empty(_MOST_TOKENS, width)
            self.offsets, self.gradients = torch.empty(_MOST_TOKENS, dtype=torch.int32), torch.empty(sum(self.sizes))
        self.stream = torch.cuda.Stream()
        self.awaiting: weakref.WeakSet[Any] = weakref.WeakSet()
        self._start_again(0)

    def _start_again(self, most_tokens: int) -> None:
        """A larger batch could not use the smaller ones' memory, which a pool never gives back."""
        self.most_tokens, self.pool = most_tokens, torch.cuda.graph_pool_handle()
        self.recordings: dict[bool, dict[_Size, list[torch.cuda.CUDAGraph]]] = {False: {}, True: {}}

    def __call__(self, hidden: Tensor, packing: Packing) -> Tensor:
        if len(hidden) > _MOST_TOKENS or self.awaiting:
            return self.blocks(hidden, packing)
        # One more sequence takes the spare tokens.
        lengths = [*packing.lengths, -len(hidden) % _TOKENS_IN_STEPS_OF]
        filled = Packing(lengths + [0] * (-len(lengths) % _SEQUENCES_IN_STEPS_OF), packing.device)
        filled.longest += -filled.longest % _TOKENS_IN_STEPS_OF
        size = _Size(sum(lengths), len(filled.offsets), filled.longest)
        filled.offsets = self.offsets[: size.offsets].copy_(filled.offsets)
        _fill(self.inputs[: size.tokens], hidden.detach())
        trains = torch.is_grad_enabled() and bool(self.tuned)
        if size.tokens > self.most_tokens:
            self._start_again(size.tokens)
        if size not in (recorded := self.recordings[trains]):
            with _undisturbed():
                recorded[size] = self._record(filled, trains)
        if trains:
            return _Trained.apply(self, size, hidden, *self.tuned.values())
        recorded[size][0].replay()
        return self.outputs[: len(hidden)].clone()

    def _record(self, packing: Packing, trains: bool) -> list[torch.cuda.CUDAGraph]:
        # Aliases, since DDP ties the parameters themselves to the default stream, on which nothing can be recorded.
        tuned = {name: parameter.detach().requires_grad_(trains) for name, parameter in self.tuned.items()}
        tokens = sum(packing.lengths)
        hidden, outputs, results = self.inputs[:tokens].detach().requires_grad_(trains), self.outputs[:tokens], []

        def forward() -> None:
            # Autocast's cached copies would go stale.
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                results.append(torch.func.functional_call(self.blocks, tuned, (hidden, packing)))
            outputs.copy_(results[-1].detach())

        def backward() -> None:
            with torch.autocast("cuda", enabled=False):
                hidden_grad, *others = torch.autograd.grad(results.pop(), [hidden, *tuned.values()], outputs)
            torch.cat([grad.flatten() for grad in others], out=self.gradients)
            outputs.copy_(hidden_grad)

        passes = [forward, backward] if trains else [forward]
        if not self.recordings[trains]:
            # The libraries cannot set themselves up while they are recorded.
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                for run in passes:
                    run()
        graphs = [torch.cuda.CUDAGraph() for _ in passes]
        for graph, run in zip(graphs, passes, strict=True):
            with torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                run()
        return graphs


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A recording is spoilt by another thread's, or by an old graph being collected."""
    with _recording:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


class _Size(NamedTuple):
    tokens: int
    offsets: int
    longest: int


def _fill(buffer: Tensor, values: Tensor) -> None:
    buffer[: len(values)] = values
    buffer[len(values) :] = 0


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, size: _Size, hidden: Tensor, *tuned: Tensor) -> Tensor:
        ctx.replay, ctx.size = replay, size
        replay.awaiting.add(ctx)
        replay.recordings[True][size][0].replay()
        return replay.outputs[: len(hidden)].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        replay = ctx.replay
        replay.awaiting.remove(ctx)
        _fill(replay.outputs[: ctx.size.tokens], grad)
        replay.recordings[True][ctx.size][1].replay()
        flat = zip(replay.gradients.clone().split(replay.sizes), replay.tuned.values(), strict=True)
        tuned = (own if parameter.ndim == 1 else own.view_as(parameter) for own, parameter in flat)
        return None, None, replay.outputs[: len(grad)].clone(), *tuned
