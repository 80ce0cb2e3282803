"""An NVIDIA or AMD GPU: kernels on one stream, and a side stream for each direction of copy.

Host buffers come from torch's pinned allocator, which reuses one only after its copy has ended.
"""

import math

import numpy as np
import torch
from torch import Tensor

from twinserve_engine.devices.interface import DeviceDefaults, Download
from twinserve_kernels.interface import Kernels
from twinserve_kernels.triton.backend import TritonKernels
from twinserve_kernels.triton.device import upload


class CudaMarker:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._event = torch.cuda.Event(enable_timing=True)
        self._event.record(stream)

    def reached(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        self._event.synchronize()

    def seconds_since(self, earlier: "CudaMarker") -> float:
        return earlier._event.elapsed_time(self._event) / 1000


class CudaDevice:
    defaults = DeviceDefaults(
        chunk_tokens=8192,
        shared_chunk_seconds=0.05,
        memory_fraction=0.92,
        prefix_cache_bytes=math.inf,
        warms_up=True,
        captures_collectives=True,
    )

    def __init__(self, index: int, dtype: torch.dtype, sharers: int = 1) -> None:
        self._device = torch.device("cuda", index)
        self.enter_thread()
        self.kernels: Kernels = TritonKernels(self._device, dtype)
        self.sharers = sharers
        self._compute = torch.cuda.default_stream(self._device)
        self._inbound, self._outbound = (torch.cuda.Stream(self._device) for _ in range(2))

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def memory_held(self) -> int:
        return torch.cuda.memory_reserved(self._device)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self._device)
        # Each thread has its own, which its first request would otherwise wait for.
        torch.cuda.current_blas_handle()

    def mark(self) -> CudaMarker:
        return CudaMarker(self._compute)

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)

    def stage(self, data: bytes | memoryview) -> Tensor:
        staged = torch.empty(len(data), dtype=torch.uint8, pin_memory=True)
        staged.numpy()[:] = np.frombuffer(data, np.uint8)
        return staged

    def upload_staged(self, staged: Tensor) -> Tensor:
        with torch.cuda.stream(self._inbound):
            tensor = staged.to(self._device, non_blocking=True)
        self._compute.wait_stream(self._inbound)
        tensor.record_stream(self._compute)
        return tensor

    def download(self, tensor: Tensor) -> Download:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        self._outbound.wait_stream(self._compute)
        with torch.cuda.stream(self._outbound):
            host.copy_(tensor, non_blocking=True)
        tensor.record_stream(self._outbound)
        return Download(host.numpy(), CudaMarker(self._outbound))
