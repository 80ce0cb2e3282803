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
    # How much memory the prefix cache may bring into use beyond what requests have needed.
    prefix_cache_bytes: float
    # Whether to run every kind of step at start-up, to compile kernels and to measure their memory.
    warms_up: bool
    # Whether a captured step may hold collectives and torch operations besides kernels.
    captures_collectives: bool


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

    # How many of this machine's processes divide the device's memory between them.
    sharers: int

    def free_memory(self) -> int: ...

    def memory_held(self) -> int:
        """By this process, with what it keeps for the activations of later steps."""

    def enter_thread(self) -> None:
        """Every thread that queues work calls this first."""

    def mark(self) -> Marker: ...

    def upload(self, array: np.ndarray) -> Tensor:
        """The caller gives `array` up."""

    def stage(self, data: bytes | memoryview) -> Tensor:
        """A host copy for `upload_staged`. Any thread may make it, to spare the engine's."""

    def upload_staged(self, staged: Tensor) -> Tensor:
        """Like `upload`, but overlapping the work that is already queued."""

    def download(self, tensor: Tensor) -> Download:
        """Overlaps the work that is queued later. The caller gives `tensor` up."""
