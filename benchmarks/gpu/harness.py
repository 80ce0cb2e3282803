"""Timing, and the device's own limits, against which every figure is a ratio."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch


@dataclass(frozen=True)
class Figure:
    what: str
    # None when it could not be measured; `detail` then says why.
    value: float | None
    unit: str  # "x" for a speed-up, "%" for a share, or "" for a count.
    target: float | None = None
    lower_is_better: bool = False
    detail: str = ""


class Bench:
    """A GPU, or with `toy` a rehearsal under the interpreter, whose times mean nothing."""

    def __init__(self, toy: bool) -> None:
        self.toy = toy
        self.device = torch.device("cpu" if toy else "cuda")
        self.dtype = torch.float32 if toy else torch.bfloat16

    def seconds(self, work: Callable[[], object], graph: bool = False) -> float:
        """The median time of a call among back-to-back ones, with the host's share.

        With `graph` the calls are replayed from a CUDA graph, which leaves the host out. Nothing
        flushes the L2 cache: work that is bound by memory must touch far more than fits there.
        """
        if self.toy:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start
        work()
        if graph:
            recorded = torch.cuda.CUDAGraph()
            with torch.cuda.graph(recorded):
                work()
            work = recorded.replay
        calls = max(1, min(100, int(0.02 / _time_calls(work, 1))))
        return statistics.median(_time_calls(work, calls) for _ in range(5))

    @cached_property
    def bandwidth(self) -> float:
        """Bytes read plus written per second, in a large copy."""
        source = torch.empty(2**16 if self.toy else 2**30, dtype=torch.uint8, device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    @cached_property
    def matmul_rate(self) -> float:
        """FLOP/s of a large square product."""
        size = 64 if self.toy else 8192
        a, b = torch.randn(2, size, size, dtype=self.dtype, device=self.device)
        return 2 * size**3 / self.seconds(lambda: a @ b.T)


def _time_calls(work: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls
