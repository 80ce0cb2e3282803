"""From settings to a model and its cache pool, on a device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from twinserve_common.errors import StartupError
from twinserve_common.model_files import fetch_metadata, fetch_weights
from twinserve_common.settings import WorkerSettings
from twinserve_engine.cache.layout import CacheLayout
from twinserve_engine.cache.pool import CachePool
from twinserve_engine.cache.sizing import Capacity, gigabytes, plan_capacity
from twinserve_engine.devices.interface import Device
from twinserve_engine.layers.block import Weights
from twinserve_engine.models.checkpoint import Checkpoint
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.models.dummy_weights import DummyWeights
from twinserve_engine.models.families import read_model_config
from twinserve_engine.models.model import Model

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class LoadedModel:
    """What the tiers of one worker share."""

    device: Device
    model: Model
    pool: CachePool
    capacity: Capacity


def load_model(
    settings: WorkerSettings, report: Callable[[str], None] = lambda progress: None
) -> LoadedModel:
    """Whatever can be refused is refused before the slow parts begin."""
    config = read_model_config(fetch_metadata(settings.model, settings.revision))
    source: Checkpoint | DummyWeights
    if settings.load_format == "dummy":
        dtype = _DTYPES.get(settings.dtype) or _DTYPES.get(config.dtype, torch.bfloat16)
        source = DummyWeights(config, dtype, torch.device("cpu"))
    else:
        report("fetching weights")
        shards = fetch_weights(settings.model, settings.revision)
        source = Checkpoint(shards, config, _DTYPES.get(settings.dtype))
    report("preparing kernels (slow only the first time)")
    device = _open_device()
    capacity = _fit(config, source.bytes, device, settings)
    model = Model(
        config,
        Weights(source, device.kernels),
        capacity.context_length,
        lambda loaded: report(f"loading weights, {loaded * 100 // len(config.stages)}%"),
    )
    pool = CachePool(config, device, capacity.pages, capacity.slots, capacity.context_length)
    return LoadedModel(device, model, pool, capacity)


def _open_device() -> Device:
    from twinserve_kernels.cpu.backend import CpuKernels

    from twinserve_engine.devices.cpu import CpuDevice

    # torch only copies here, and its idle threads would spin on the cores that the kernels use.
    torch.set_num_threads(1)
    return CpuDevice(CpuKernels())


def _fit(
    config: ModelConfig, weight_bytes: int, device: Device, settings: WorkerSettings
) -> Capacity:
    fraction = settings.mem_fraction_static or device.defaults.memory_fraction
    memory = int(device.free_memory() * fraction / settings.device_sharers)
    if weight_bytes > memory:
        each = f" for each of {settings.device_sharers} workers" * (settings.device_sharers > 1)
        raise StartupError(
            f"not enough memory: the weights need {gigabytes(weight_bytes)}, and "
            f"{gigabytes(memory)} is available{each} (--mem-fraction-static {fraction})"
        )
    layout = CacheLayout.of(config, device.kernels.dtype)
    return plan_capacity(layout, memory - weight_bytes, config.max_positions, settings)
