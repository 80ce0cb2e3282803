"""From the expert flags to a dispatcher, a recorder and a balancer."""

from collections.abc import Mapping

from twinserve_common.errors import StartupError
from twinserve_common.settings import WorkerSettings
from twinserve_engine.cache.sizing import DEFAULT_SLOTS
from twinserve_engine.devices.interface import Device
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.moe.balancer import ExpertBalancer
from twinserve_engine.moe.block import Moe, MoeConfig
from twinserve_engine.moe.dispatch import Dispatcher, TorchDispatcher, dispatch_nothing
from twinserve_engine.moe.mori import MoriDispatcher, import_mori
from twinserve_engine.moe.recorder import ExpertRecorder
from twinserve_engine.ranks.topology import Topology
from twinserve_engine.ranks.world import World


class ExpertSetup:
    def __init__(self, settings: WorkerSettings, shard: ModelConfig, topology: Topology) -> None:
        """Refuses the flags that cannot apply to this model and layout."""
        self._settings, self._shard = settings, shard
        self._layers = [stage.block for stage in shard.stages if isinstance(stage.block, MoeConfig)]
        self.moves = settings.enable_eplb
        self.counts = self.moves or settings.expert_distribution_recorder_mode != "none"
        is_given = {
            "--enable-eplb": self.moves,
            "--expert-distribution-recorder-mode": self.counts,
            "--ep-num-redundant-experts": topology.flags.ep_num_redundant_experts,
            "--moe-a2a-backend": topology.dispatches,
        }
        for flag, given in is_given.items():
            if given and not self._layers:
                raise StartupError(f"{flag} cannot apply: {settings.model} has no expert layers")
        if self.moves and topology.expert_groups == 1:
            raise StartupError("--enable-eplb needs --ep-size above 1, in every worker")
        self._mori = None

    def import_library(self) -> None:
        """Refuses a machine that cannot run the dispatcher."""
        if self._settings.parallelism.moe_a2a_backend == "mori":
            self._mori = import_mori(self._settings.device)

    def open_dispatcher(self, world: World, device: Device, prefills: bool) -> Dispatcher:
        settings, topology = self._settings, world.topology
        if not topology.dispatches:
            return dispatch_nothing
        if topology.flags.moe_a2a_backend == "torch":
            return TorchDispatcher(world.communicator("experts"))
        replica_rows = [settings.max_running_requests or DEFAULT_SLOTS]
        if prefills:
            replica_rows.append(settings.chunked_prefill_size or device.defaults.chunk_tokens)
        return MoriDispatcher(
            self._mori,
            world.communicator("experts"),
            self._layers[0],
            self._shard.hidden_size,
            device.kernels.dtype,
            capacities=[-(-rows // topology.replica_size) for rows in replica_rows],
            ranks_per_machine=min(topology.size, settings.local_count),
            device=device.kernels.device,
            fp8_group=self._shard.expert_fp8_group,
        )

    def watch(
        self, layers: Mapping[str, Moe], world: World
    ) -> tuple[ExpertRecorder | None, ExpertBalancer | None]:
        if not self.counts:
            return None, None
        recorder = ExpertRecorder(layers, world)
        interval = self._settings.eplb_rebalance_num_iterations
        return recorder, ExpertBalancer(recorder, world, interval) if self.moves else None
