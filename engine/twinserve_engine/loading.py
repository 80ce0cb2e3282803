"""From settings to a model and its cache pool, on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from twinserve_common.errors import StartupError
from twinserve_common.identity import fingerprint
from twinserve_common.model_files import fetch_weights
from twinserve_common.settings import WorkerSettings
from twinserve_engine.blueprint import Blueprint, DeclareBoundaries
from twinserve_engine.boundaries.fused import require_nvidia
from twinserve_engine.cache.layout import CacheLayout
from twinserve_engine.cache.pool import CachePool
from twinserve_engine.cache.sizing import Capacity, gigabytes, plan_capacity
from twinserve_engine.devices.interface import Device
from twinserve_engine.devices.selection import open_device
from twinserve_engine.layers.block import WeightSource
from twinserve_engine.models.checkpoint import Checkpoint
from twinserve_engine.models.dummy_weights import DummyWeights
from twinserve_engine.models.model import Model
from twinserve_engine.models.quantizing import QuantizingSource
from twinserve_engine.moe.balancer import ExpertBalancer
from twinserve_engine.moe.recorder import ExpertRecorder
from twinserve_engine.ranks.world import World, join_world


@dataclass(frozen=True)
class LoadedModel:
    """What the tiers of one worker share."""

    world: World
    device: Device
    model: Model
    pool: CachePool
    capacity: Capacity
    fuses_all_reduce: bool
    recorder: ExpertRecorder | None = None
    balancer: ExpertBalancer | None = None
    # Equal among workers that can continue each other's requests.
    fingerprint: str = ""
    # The bytes that each rank was given, weights included.
    memory_budget: int = 0

    def after_step(self) -> None:
        if self.balancer is not None:
            self.balancer.after_step()


def load_model(
    settings: WorkerSettings,
    report: Callable[[str], None] = lambda progress: None,
    rehearse: Callable[[LoadedModel], object] = lambda loaded: None,
    device: Device | None = None,
    prefills: bool = True,
    boundaries: Sequence[DeclareBoundaries] = (),
) -> LoadedModel:
    """Whatever can be refused is refused before the slow parts begin.

    `rehearse` runs the largest steps on a pool with only its scratch page and slot, and the real
    pool gets the memory that they leave. `boundaries` declares those of each tier to be run.
    """
    blueprint = Blueprint(settings, boundaries)
    config, shard, topology = blueprint.config, blueprint.shard, blueprint.topology
    experts, is_fp8 = blueprint.experts, blueprint.has_fp8_cache
    if fuses := settings.enable_fused_all_reduce:
        require_nvidia(settings.device)
    experts.import_library()
    checkpoint, shards, dtype = None, [], blueprint.dtype
    if settings.load_format != "dummy":
        shards = fetch_weights(settings.model, settings.revision, report)
        checkpoint = Checkpoint(shards, blueprint.stored_config, blueprint.asked_dtype)
        dtype = checkpoint.dtype
    report("preparing kernels (slow only the first time)")
    device = device or open_device(settings, dtype, prefills)
    source: WeightSource = checkpoint or DummyWeights(config, dtype, device.kernels.device)
    if checkpoint and config is blueprint.stored_config:
        weight_bytes = checkpoint.bytes(shard, device.kernels.dtype)
    else:
        weight_bytes = config.weight_bytes(shard, dtype.itemsize)
        if config.quantizations:
            source = QuantizingSource(source, config, device.kernels.device)

    join_world(settings, device.kernels.device)
    world = World(topology)
    # Before free memory is measured, as mori takes a heap.
    dispatch = experts.open_dispatcher(world, device, prefills)

    held_before = device.memory_held()
    budget = settings.memory_budget or _memory_for(weight_bytes, device, world, settings)
    layout = CacheLayout.of(shard, device.kernels.dtype, is_fp8)
    memory = budget - weight_bytes
    # Rotary tables are as long as the context, which planning again can only shorten.
    context = plan_capacity(layout, memory, config.max_positions, settings).context_length
    capacity = plan_capacity(layout, memory - config.rotary_bytes(context), context, settings)
    model = Model(
        config,
        shard,
        source,
        device.kernels,
        topology,
        dispatch,
        capacity.context_length,
        lambda loaded: report(f"loading weights, {loaded * 100 // len(config.stages)}%"),
        counts_experts=experts.counts,
        moves_experts=experts.moves,
    )
    if device.defaults.warms_up:
        report("warming up (slow only the first time)")
        empty = replace(capacity, pages=0, slots=0)
        scratch = CachePool(config, shard, device, empty, world, is_fp8)
        rehearse(LoadedModel(world, device, model, scratch, capacity, fuses))
        memory = world.minimum(budget - (device.memory_held() - held_before))
        capacity = plan_capacity(layout, memory, capacity.context_length, settings)
    pool = CachePool(config, shard, device, capacity, world, is_fp8)
    recorder, balancer = experts.watch(model.expert_layers, world)
    dtypes = [str(dtype), str(layout.dtype), str(layout.kv_dtype), settings.quantization]
    identity = fingerprint(blueprint.folder, shards, dtypes)
    return LoadedModel(
        world, device, model, pool, capacity, fuses, recorder, balancer, identity, budget
    )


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
