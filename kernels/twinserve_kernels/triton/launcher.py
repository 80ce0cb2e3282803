"""The one door through which Triton kernels are launched, and the GPU that they are tuned for."""

import importlib
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton import JITFunction


@dataclass(frozen=True)
class Gpu:
    arch: str  # "sm_90", "gfx942", ...
    processors: int  # Streaming multiprocessors, or compute units.
    shared_memory: int  # Bytes that one program may use.

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


H100 = Gpu("sm_90", 132, 232_448)
MI300X = Gpu("gfx942", 304, 65_536)
MI355X = Gpu("gfx950", 256, 163_840)


class Launcher:
    """Subclasses record launches instead, to replay them or to compile them for another GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        _settle_cache_keys()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        kernel[grid](*args, **constants)


def _settle_cache_keys() -> None:
    """Hashes every kernel in a fixed order, so that all processes share Triton's disk cache.

    In Triton 3.6, a kernel's key depends on which of its callees were hashed before it.
    """
    for found in pkgutil.iter_modules([str(Path(__file__).parent)]):
        for value in vars(importlib.import_module(f"{__package__}.{found.name}")).values():
            if isinstance(value, JITFunction):
                _ = value.cache_key
