"""The CPU, whose work is done by the time it has been queued."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from twinserve_engine.devices.interface import DeviceDefaults, Download
from twinserve_kernels.interface import Kernels


@dataclass(frozen=True)
class CpuMarker:
    time: float = field(default_factory=time.perf_counter)

    def reached(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def seconds_since(self, earlier: "CpuMarker") -> float:
        return self.time - earlier.time


class CpuDevice:
    defaults = DeviceDefaults(
        chunk_tokens=512,
        shared_chunk_seconds=0.7,
        memory_fraction=0.85,
        prefix_cache_bytes=700e6,
        warms_up=False,
        captures_collectives=False,
    )

    def __init__(self, kernels: Kernels, sharers: int = 1) -> None:
        self.kernels = kernels
        self.sharers = sharers

    def free_memory(self) -> int:
        free = psutil.virtual_memory().available
        # A container's limit, under cgroup v2 or v1. With none, the file is absent, huge or "max".
        for name in "memory.max", "memory/memory.limit_in_bytes":
            with suppress(OSError, ValueError):
                limit = int(Path("/sys/fs/cgroup", name).read_text())
                free = min(free, limit - self.memory_held())
        return free

    def memory_held(self) -> int:
        return psutil.Process().memory_info().rss

    def enter_thread(self) -> None:
        pass

    def mark(self) -> CpuMarker:
        return CpuMarker()

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.kernels.device)

    def stage(self, data: bytes | memoryview) -> Tensor:
        return torch.from_numpy(np.frombuffer(data, np.uint8).copy())

    def upload_staged(self, staged: Tensor) -> Tensor:
        return staged

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor.numpy(), CpuMarker())
