"""Runs or records launches, and owns the memory that they write."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinserve_kernels.cpu.kernel import Kernel
from twinserve_kernels.cpu.library import load_kernels
from twinserve_kernels.cpu.memory import Arena, as_tensor, map_memory
from twinserve_kernels.cpu.pool import ThreadPool, assist, launch_words, lead


class Grid(NamedTuple):
    """The tasks of a launch: `tasks_per_unit` adjacent ones for each unit, such as a row.

    `live_units` is an int32 that is read when the launch runs. Units from there on are skipped.
    """

    units: int
    live_units: Tensor | None = None
    tasks_per_unit: int = 1


class Launcher:
    """For one thread at a time."""

    device = torch.device("cpu")

    def __init__(self, kernels: Sequence[Kernel], threads: int) -> None:
        self._addresses = load_kernels([lead, assist, *kernels])
        self._pool = ThreadPool(threads, self._addresses)
        # Apart, because a replay overwrites the memory of tensors that died during its capture.
        self._eager_arena, self._capture_arena = Arena(), Arena()
        self._recording: array[int] | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        arena = self._eager_arena if self._recording is None else self._capture_arena
        return arena.empty(shape, dtype)

    def zeros_for_weights(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return as_tensor(map_memory(math.prod(shape) * dtype.itemsize), shape, dtype)

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Any) -> None:
        live_units = 0 if grid.live_units is None else grid.live_units.data_ptr()
        function, encoded = self._addresses[kernel], kernel.encode(arguments)
        words = launch_words(function, grid.units, live_units, grid.tasks_per_unit, encoded)
        if self._recording is None:
            self._pool.run(array("q", words))
        else:
            self._recording.extend(words)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        launches = self._recording = array("q")
        try:
            step()
        finally:
            self._recording = None

        # The launches hold bare addresses: `step` keeps its tensors alive, and `self` the arena.
        def replay(_step: object = step) -> None:
            self._pool.run(launches)

        return replay


class MetaLauncher(Launcher):
    """Compiles and runs nothing, and makes meta tensors, which have no values to read."""

    device = torch.device("meta")

    def __init__(self) -> None:
        self.launched: list[str] = []

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros_for_weights(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self.empty(*shape, dtype=dtype)

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Any) -> None:
        kernel.encode(arguments)
        self.launched.append(kernel.name)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        step()
        return step
