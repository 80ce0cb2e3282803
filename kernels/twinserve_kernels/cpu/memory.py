"""Host memory for weights and activations."""

import math
import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def map_memory(size: int) -> np.ndarray:
    """Page-aligned zero bytes, committed when touched, in huge pages where the system has them."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    mapping = mmap.mmap(-1, max(1, size + slack), flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE if slack else 0
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start : start + size]


def as_tensor(memory: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(memory).view(dtype).view(shape)


class Arena:
    """Hands out tensors whose memory is used again once they and all their views are gone.

    Memory never returns to the system, so its addresses stay valid and it faults in only once.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        capacity = max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
        free = self._free[capacity]
        block = free.pop() if free else map_memory(capacity)
        lease = block[:size]  # the tensor's storage holds the only reference
        weakref.finalize(lease, free.append, block).atexit = False
        return as_tensor(lease, shape, dtype)
