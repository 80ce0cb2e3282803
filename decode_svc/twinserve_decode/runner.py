"""Runs decode steps as captured graphs, one pair for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from twinserve_decode.buffers import StepBuffers
from twinserve_decode.logit_edits import LogitEditor, gather_edits
from twinserve_decode.scheduler import ROLE, Row
from twinserve_decode.staging import Input, StagedStep
from twinserve_engine.boundaries.forward import Forward
from twinserve_engine.boundaries.plan import Policy, Stack, choose_reduction, declare_stack
from twinserve_engine.devices.interface import Marker
from twinserve_engine.loading import LoadedModel
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.ranks.topology import Topology
from twinserve_engine.tokens import ScoredToken
from twinserve_kernels.parameters import SamplingRows


class _Step(NamedTuple):
    forward: Callable[[], None]
    sample: Callable[[], None]
    logits: Tensor
    sampling: SamplingRows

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
        stack, policy = declare_boundaries(loaded.model.config, topology)
        self._forward = Forward(loaded, self._communicator, stack, policy)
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
                capture = loaded.model.kernels.capture
                step = step._replace(forward=capture(step.forward), sample=capture(step.sample))
            elif defaults.warms_up:
                step.run()
            self._steps[size] = step
        self._editor = LogitEditor(loaded.device)
        share = loaded.world.share
        self._run_everywhere = share(ROLE, self._run)
        self._forward_everywhere = share(f"{ROLE} forward", self._run_forward)
        self._shape_everywhere = share(f"{ROLE} shaped sampling", self._sample_shaped)

    def launch(
        self, rows: Sequence[Row], finish_launched: Callable[[], None] = lambda: None
    ) -> tuple[Marker, Callable[[], list[ScoredToken]]]:
        """Queues one step. The function reads its tokens, once the marker is reached."""
        self._loaded.pool.map_pages(row.lease for row in rows)
        staged = StagedStep(rows, self._topology.replicas, self._bucket_for)
        if all(row.request.shaper is None for row in rows):
            results = self._run_everywhere(staged.inputs)
        else:
            # Shaping needs the previous step's tokens. The device runs the forward pass meanwhile.
            self._forward_everywhere(staged.inputs)
            finish_launched()
            shaped = [
                (place, row.request.shaper, row.request.choice.top_logprobs is not None)
                for place, row in zip(staged.places.tolist(), rows, strict=True)
                if row.request.shaper is not None
            ]
            edits, masks = gather_edits([(place, shaper) for place, shaper, _ in shaped])
            rescores = np.array([any(reports for *_, reports in shaped)], np.int32)
            results = self._shape_everywhere(staged.inputs, edits, masks, rescores)
        download = self._loaded.device.download(results)
        return download.marker, lambda: staged.read_tokens(download.array)

    def _bucket_for(self, rows: int) -> int:
        return self._sizes[bisect_left(self._sizes, rows)]

    def _run(self, inputs: np.ndarray) -> Tensor:
        self._run_forward(inputs)
        self._steps[inputs.shape[2]].sample()
        return self._collect(inputs)

    def _run_forward(self, inputs: np.ndarray) -> None:
        self._buffers.fill(inputs)
        self._steps[inputs.shape[2]].forward()

    def _sample_shaped(
        self, inputs: np.ndarray, edits: np.ndarray, masks: np.ndarray, rescores: np.ndarray
    ) -> Tensor:
        """With `rescores`, logprobs are then taken again, of the model's own logits."""
        step = self._steps[size := inputs.shape[2]]
        unshaped = step.logits.clone() if rescores[0] else None
        self._editor.apply(step.logits, self._topology.replica * size, edits, masks)
        step.sample()
        if unshaped is not None:
            step.logits.copy_(unshaped)
            step.sampling.given_token.copy_(step.sampling.token_ids)
            step.sample()
            step.sampling.given_token.fill_(-1)
        return self._collect(inputs)

    def _collect(self, inputs: np.ndarray) -> Tensor:
        sampling = self._steps[inputs.shape[2]].sampling
        self._buffers.keep_sampled(sampling.token_ids)
        results = sampling.results(top_count=int(inputs[Input.TOP_COUNT].max()))
        return self._communicator.gather_replicas(results, [len(results)] * inputs.shape[1])

    def _step(self, size: int) -> _Step:
        forward, rows = self._forward, self._buffers.step_rows(size)
        logits, sampling_rows = self._buffers.logits[:size], self._buffers.sampling_rows(size)
        return _Step(
            lambda: forward.logits(forward(rows), rows.batch, logits),
            lambda: self._loaded.model.kernels.sample(logits, sampling_rows, rows.batch),
            logits,
            sampling_rows,
        )
