"""Runs decode steps as captured graphs, one pair for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from twinserve_decode.buffers import StepBuffers
from twinserve_decode.request import SampledToken
from twinserve_decode.scheduler import ROLE, Row
from twinserve_decode.staging import Input, StagedStep
from twinserve_engine.boundaries.forward import Forward
from twinserve_engine.boundaries.plan import Policy, Stack, choose_reduction, declare_stack
from twinserve_engine.devices.interface import Marker
from twinserve_engine.loading import LoadedModel
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.ranks.topology import Scope, Topology


class _Step(NamedTuple):
    forward: Callable[[], None]
    sample: Callable[[], None]

    def run(self) -> None:
        self.forward()
        self.sample()


def declare_boundaries(config: ModelConfig, topology: Topology) -> tuple[Stack, Policy]:
    """Replicas have few rows, padded to one count, so the plan spares calls rather than bytes."""
    policy = Policy(choose_reduction(config, topology, ragged=False), gathers_partial_sums=True)
    return declare_stack(config, topology, feeds_head=True), policy


def bucket_sizes(largest: int) -> list[int]:
    """1, 2, 4, 8, then each at most half again the one before."""
    sizes = [1, 2, 4]
    while sizes[-1] < largest:
        power = 1 << sizes[-1].bit_length()
        sizes += [power, power * 3 // 2]
    return [size for size in sizes if size < largest] + [largest]


class DecodeRunner:
    def __init__(self, loaded: LoadedModel, largest_graph: int) -> None:
        """Buckets past `largest_graph` are launched kernel by kernel instead of captured."""
        self._loaded = loaded
        self._topology = topology = loaded.world.topology
        self._communicator = loaded.world.communicator(ROLE)
        self._forward = Forward(
            *declare_boundaries(loaded.model.config, topology),
            loaded.model,
            loaded.pool.shard.layer_caches,
            self._communicator,
        )
        slots, defaults = loaded.capacity.slots, loaded.device.defaults
        # Where a replica's ranks each own a slice of its rows, the slices must be equal.
        is_sliced = topology.replicas > 1 or min(topology.dense.size, topology.moe.size) == 1
        unit = topology.replica_size if is_sliced else 1
        sizes = {*bucket_sizes(slots), min(largest_graph, slots)} - {0}
        sizes = {-(-size // unit) * unit for size in sizes}
        self._sizes = sorted(sizes)
        self._buffers = StepBuffers(loaded, max(sizes))
        if topology.size > 1 and not defaults.captures_collectives:
            largest_graph = 0
        self._steps: dict[int, _Step] = {}
        # Largest first, so that the smaller ones fit in the memory that it leaves.
        for size in reversed(self._sizes):
            step = self._step(size)
            if size - unit < largest_graph:
                step = _Step(*map(loaded.model.kernels.capture, step))
            elif defaults.warms_up:
                step.run()
            self._steps[size] = step
        self._run_everywhere = loaded.world.share(ROLE, self._run)

    def launch(self, rows: Sequence[Row]) -> tuple[Marker, Callable[[], list[SampledToken]]]:
        """Queues one step. The function reads its tokens, once the marker is reached."""
        self._loaded.pool.map_pages(row.lease for row in rows)
        staged = StagedStep(rows, self._topology.replicas, self._bucket_for)
        download = self._loaded.device.download(self._run_everywhere(staged.inputs))
        return download.marker, lambda: staged.read_tokens(download.array)

    def _bucket_for(self, rows: int) -> int:
        return self._sizes[bisect_left(self._sizes, rows)]

    def _run(self, inputs: np.ndarray) -> Tensor:
        _, replicas, size = inputs.shape
        self._buffers.fill(inputs)
        self._steps[size].run()
        results = self._buffers.collect(size, top_count=int(inputs[Input.TOP_COUNT].max()))
        if replicas == 1:
            return results
        by_rank = self._communicator.all_gather(results[None], Scope.WORLD)
        return by_rank[:: self._topology.replica_size].flatten(0, 1).contiguous()

    def _step(self, size: int) -> _Step:
        forward, rows = self._forward, self._buffers.step_rows(size)
        logits, sampling_rows = self._buffers.logits[:size], self._buffers.sampling_rows(size)
        return _Step(
            lambda: forward.logits(forward(rows), rows.batch, logits),
            lambda: self._loaded.model.kernels.sample(logits, sampling_rows, rows.batch),
        )
