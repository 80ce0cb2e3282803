"""A device runs queued work in order. Nothing here makes the host wait, except `Marker.wait`."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from torch import Tensor

from twinserve_kernels.interface import Kernels


@dataclass(frozen=True)
class DeviceDefaults:
    chunk_tokens: int
    # How long a chunk may hold up the streams that share its device.
    shared_chunk_seconds: float
    memory_fraction: float


class Marker(Protocol):
    """A point in the device's queue. Any thread may wait for it."""

    def reached(self) -> bool: ...

    def wait(self) -> None: ...

    def seconds_since(self, earlier: Self) -> float:
        """Both must have been reached."""


@dataclass(frozen=True)
class Download:
    """`array` holds its values once `marker` is reached."""

    array: np.ndarray
    marker: Marker


class Device(Protocol):
    kernels: Kernels
    defaults: DeviceDefaults

    def free_memory(self) -> int: ...

    def mark(self) -> Marker: ...

    def upload(self, array: np.ndarray) -> Tensor:
        """The caller gives `array` up."""

    def download(self, tensor: Tensor) -> Download:
        """The caller gives `tensor` up."""
