"""From settings to a model and its cache pool, on a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from twinserve_common.errors import StartupError
from twinserve_common.model_files import fetch_metadata, fetch_weights
from twinserve_common.settings import WorkerSettings
from twinserve_engine.boundaries.plan import choose_reduction
from twinserve_engine.cache.layout import CacheLayout
from twinserve_engine.cache.pool import CachePool
from twinserve_engine.cache.sizing import Capacity, gigabytes, plan_capacity
from twinserve_engine.devices.interface import Device
from twinserve_engine.devices.selection import open_device
from twinserve_engine.models.checkpoint import Checkpoint
from twinserve_engine.models.dummy_weights import DummyWeights
from twinserve_engine.models.families import read_model_config
from twinserve_engine.models.model import Model
from twinserve_engine.moe.dispatch import Dispatcher, TorchDispatcher, dispatch_nothing
from twinserve_engine.ranks.topology import Topology
from twinserve_engine.ranks.world import World, join_world

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class LoadedModel:
    """What the tiers of one worker share."""

    world: World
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
    topology = Topology(settings.parallelism, settings.rank)
    shard = config.shard(topology)
    choose_reduction(config, topology, ragged=True)
    asked_dtype = _DTYPES.get(settings.dtype)
    checkpoint = None
    if settings.load_format != "dummy":
        shards = fetch_weights(settings.model, settings.revision, report)
        checkpoint = Checkpoint(shards, config, asked_dtype)
    dtype = asked_dtype or (checkpoint.dtype if checkpoint else _DTYPES.get(config.dtype))
    dtype = dtype or torch.bfloat16
    report("preparing kernels (slow only the first time)")
    device = device or open_device(settings, dtype)
    source = checkpoint or DummyWeights(config, dtype, device.kernels.device)

    join_world(settings, device.kernels.device)
    world = World(topology)

    weight_bytes = source.bytes * shard.weight_count // config.weight_count
    held_before, memory = device.memory_held(), _memory_for(weight_bytes, device, world, settings)
    layout = CacheLayout.of(shard, device.kernels.dtype)
    capacity = plan_capacity(layout, memory - weight_bytes, config.max_positions, settings)
    model = Model(
        config,
        source,
        device.kernels,
        topology,
        _open_dispatcher(world),
        capacity.context_length,
        lambda loaded: report(f"loading weights, {loaded * 100 // len(config.stages)}%"),
    )
    if device.defaults.warms_up:
        report("warming up (slow only the first time)")
        scratch = CachePool(config, device, replace(capacity, pages=0, slots=0), world)
        rehearse(LoadedModel(world, device, model, scratch, capacity))
        memory = world.minimum(memory - (device.memory_held() - held_before))
        capacity = plan_capacity(layout, memory, capacity.context_length, settings)
    return LoadedModel(world, device, model, CachePool(config, device, capacity, world), capacity)


def _open_dispatcher(world: World) -> Dispatcher:
    if world.topology.dispatches:
        return TorchDispatcher(world.communicator("experts"))
    return dispatch_nothing


def _memory_for(weight_bytes: int, device: Device, world: World, settings: WorkerSettings) -> int:
    """How much each rank may use in all."""
    fraction = settings.mem_fraction_static or device.defaults.memory_fraction
    memory = world.minimum(int(device.free_memory() * fraction / device.sharers))
    if weight_bytes > memory:
        each = f" for each of {device.sharers} processes" * (device.sharers > 1)
        raise StartupError(
            f"not enough memory: the weights need {gigabytes(weight_bytes)}, and "
            f"{gigabytes(memory)} is available{each} (--mem-fraction-static {fraction})"
        )
    return memory
