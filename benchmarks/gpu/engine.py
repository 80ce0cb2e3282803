"""A whole engine with dummy weights, for the decode and prefill benchmarks."""

import gc
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.harness import Bench
from benchmarks.gpu.models import write_config
from tests.support.local_engine import LocalEngine
from twinserve_engine.devices.cuda import CudaDevice
from twinserve_engine.devices.interface import Device
from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import RouterParameters
from twinserve_kernels.triton.backend import TritonKernels


class WatchedKernels(TritonKernels):
    """Keeps hold of each decode bucket's graphs and expert ids. It adds no work to a step."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.expert_ids: dict[int, dict[int, Tensor]] = {}  # By bucket, then by router.
        self.graphs: dict[int, list[Callable[[], None]]] = {}
        self._bucket = 0

    def prepare(self, batch: Batch) -> Batch:
        self._bucket = len(batch.token_ids)
        return super().prepare(batch)

    def route(
        self, x: Tensor, matrix: Any, router: RouterParameters, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        ids, weights = super().route(x, matrix, router, batch)
        if batch.spans is None:
            self.expert_ids.setdefault(len(x), {})[id(router)] = ids
        return ids, weights

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = super().capture(step)
        self.graphs.setdefault(self._bucket, []).append(graph)
        return graph


def open_engine(bench: Bench, model: str, layers: int | None, **settings: int) -> LocalEngine:
    device: Device
    if bench.toy:
        from twinserve_engine.devices.cpu import CpuDevice

        device = CpuDevice(WatchedKernels(bench.device, bench.dtype))
    else:
        gc.collect()
        torch.cuda.empty_cache()
        device = CudaDevice(0, bench.dtype)
        device.kernels = WatchedKernels(device.kernels.device, bench.dtype)
    with tempfile.TemporaryDirectory() as folder:
        write_config(model, Path(folder), layers, bench.toy)
        return LocalEngine(folder, device, load_format="dummy", **settings)
