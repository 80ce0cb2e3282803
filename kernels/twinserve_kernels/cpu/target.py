"""The processor that kernels are compiled for, and the share of it that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

from llvmlite import binding as llvm
from numba import config

# Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host's.
CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = (
    llvm.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
IS_X86: bool = llvm.get_process_triple().startswith("x86")
IS_ARM: bool = llvm.get_process_triple().startswith(("aarch64", "arm64"))


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores in the affinity mask, or as many as the container's CPU quota pays for."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # No quota is a missing file, "max" or -1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroups / f).read_text() for f in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
