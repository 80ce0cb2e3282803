"""What the back end needs of a device besides launches: its description, copies and graphs.

A CPU device (under Triton's interpreter) and the meta device stand in for an H100.
"""

from collections.abc import Callable

import numpy as np
import torch
import triton
from torch import Tensor

from twinserve_kernels.triton.launcher import H100, Gpu


def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return H100
    with torch.cuda.device(device):
        driver = triton.runtime.driver.active
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(torch.cuda.current_device())
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Gpu(arch, properties["multiprocessor_count"], properties["max_shared_mem"])


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Queues a copy and returns at once. torch keeps the pinned buffer until the copy has run."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


class GraphRecorder:
    """Captures steps as graphs whose temporaries share one pool, so they must not overlap."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        # No graph is ever destroyed. torch may refuse a pool whose last graph has gone, and the
        # garbage collector could destroy one in the middle of another's capture, which is an error.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        # A real run compiles the kernels and gives cuBLAS its workspace for this stream, neither
        # of which may happen during capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # In the default mode, another thread's wait on an event would invalidate the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            step()
        return _Replay(graph, step)


class _Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph, step: Callable[[], None]) -> None:
        self._graph = graph
        # The graph holds bare addresses. This keeps alive the tensors that are behind them.
        self._step = step

    def __call__(self) -> None:
        self._graph.replay()
