"""Chooses the device. Each back end is imported only if chosen, as it has its own dependencies."""

import os

import torch

from twinserve_common.errors import StartupError
from twinserve_common.settings import WorkerSettings
from twinserve_engine.devices.interface import Device

# A quarter of the cores that it shares with a busy prefill worker. With half, decode would spend
# them on small batches, each of which reads nearly all the weights.
_DECODE_NICENESS = 5


def open_device(
    settings: WorkerSettings, weight_dtype: torch.dtype, prefills: bool = True
) -> Device:
    # torch only copies on the host, and its idle threads would spin on cores that others need.
    torch.set_num_threads(1)
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    local_ranks = min(settings.parallelism.tp_size, settings.local_count)
    if 0 < gpus < local_ranks:
        raise StartupError(f"{local_ranks} ranks need a GPU each, and this machine has {gpus}")
    if gpus:
        from twinserve_engine.devices.cuda import CudaDevice

        index = settings.local_index % gpus
        return CudaDevice(
            index, weight_dtype, sharers=len(range(index, settings.local_count, gpus))
        )
    if settings.device == "cuda":
        raise StartupError(f"--device cuda: torch {torch.__version__} finds no GPU")

    from twinserve_engine.devices.cpu import CpuDevice
    from twinserve_kernels.cpu.backend import CpuKernels
    from twinserve_kernels.cpu.target import usable_cores

    if not prefills and settings.local_count > local_ranks:
        os.nice(_DECODE_NICENESS)  # Before the threads start, which inherit it.
    # Workers take turns on the cores, but the ranks of one worker all run at once.
    threads = settings.cpu_threads or max(1, usable_cores() // local_ranks)
    return CpuDevice(CpuKernels(threads), sharers=settings.local_count)
