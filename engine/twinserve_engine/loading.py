"""From settings to a model and its cache pool, on a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from twinserve_common.errors import StartupError
from twinserve_common.model_files import fetch_metadata, fetch_weights
from twinserve_common.settings import WorkerSettings
from twinserve_engine.cache.layout import CacheLayout
from twinserve_engine.cache.pool import CachePool
from twinserve_engine.cache.sizing import Capacity, gigabytes, plan_capacity
from twinserve_engine.devices.interface import Device
from twinserve_engine.devices.selection import open_device
from twinserve_engine.layers.block import Weights
from twinserve_engine.models.checkpoint import Checkpoint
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
    settings: WorkerSettings,
    report: Callable[[str], None] = lambda progress: None,
    rehearse: Callable[[LoadedModel], object] = lambda loaded: None,
    device: Device | None = None,
) -> LoadedModel:
    """Whatever can be refused is refused before the slow parts begin.

    `rehearse` runs the largest steps on a pool with only its scratch page and slot, and the real
    pool gets the memory that they leave.
    """
    config = read_model_config(fetch_metadata(settings.model, settings.revision))
    asked_dtype = _DTYPES.get(settings.dtype)
    checkpoint = None
    if settings.load_format != "dummy":
        report("fetching weights")
        shards = fetch_weights(settings.model, settings.revision)
        checkpoint = Checkpoint(shards, config, asked_dtype)
    dtype = asked_dtype or (checkpoint.dtype if checkpoint else _DTYPES.get(config.dtype))
    dtype = dtype or torch.bfloat16
    report("preparing kernels (slow only the first time)")
    device = device or open_device(settings, dtype)
    source = checkpoint or DummyWeights(config, dtype, device.kernels.device)

    held_before, memory = device.memory_held(), _memory_for(source.bytes, device, settings)
    layout = CacheLayout.of(config, device.kernels.dtype)
    capacity = plan_capacity(layout, memory - source.bytes, config.max_positions, settings)
    model = Model(
        config,
        Weights(source, device.kernels),
        capacity.context_length,
        lambda loaded: report(f"loading weights, {loaded * 100 // len(config.stages)}%"),
    )
    if device.defaults.warms_up:
        report("warming up (slow only the first time)")
        scratch = CachePool(config, device, replace(capacity, pages=0, slots=0))
        rehearse(LoadedModel(device, model, scratch, capacity))
        memory -= device.memory_held() - held_before
        capacity = plan_capacity(layout, memory, capacity.context_length, settings)
    return LoadedModel(device, model, CachePool(config, device, capacity), capacity)


def _memory_for(weight_bytes: int, device: Device, settings: WorkerSettings) -> int:
    """How much this process may use in all."""
    fraction = settings.mem_fraction_static or device.defaults.memory_fraction
    memory = int(device.free_memory() * fraction / device.sharers)
    if weight_bytes > memory:
        each = f" for each of {device.sharers} processes" * (device.sharers > 1)
        raise StartupError(
            f"not enough memory: the weights need {gigabytes(weight_bytes)}, and "
            f"{gigabytes(memory)} is available{each} (--mem-fraction-static {fraction})"
        )
    return memory
