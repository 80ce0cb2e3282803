"""A router, the experts that it picks from, and an optional expert that sees every token."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twinserve_common.errors import StartupError
from twinserve_engine.layers.block import LayerCache, Rows, Shapes, Weights, prefixed
from twinserve_engine.layers.mlp import Mlp, MlpConfig, read_gated
from twinserve_engine.moe.dispatch import Dispatcher
from twinserve_engine.moe.placement import first_placement, list_copies
from twinserve_engine.ranks.topology import Topology
from twinserve_kernels.batch import Batch
from twinserve_kernels.interface import GatedWeights
from twinserve_kernels.parameters import RouterParameters


@dataclass(frozen=True)
class MoeConfig:
    """See `RouterParameters` for how the routing fields are used."""

    experts: int
    expert: MlpConfig
    top_k: int
    normalize: bool
    shared: MlpConfig | None = None
    # Sigmoid scores with a selection bias, instead of a softmax.
    biased_sigmoid: bool = False
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    # How many experts one rank holds. None is all of them.
    held: int | None = None

    def __post_init__(self) -> None:
        if self.experts % self.groups or self.kept_groups > self.groups:
            raise ValueError(
                f"cannot keep {self.kept_groups} of {self.groups} groups of {self.experts} experts"
            )
        if self.top_k > (eligible := self.experts // self.groups * self.kept_groups):
            raise ValueError(f"cannot pick {self.top_k} experts per token from {eligible}")

    def shard(self, topology: Topology) -> Self:
        redundant = topology.flags.ep_num_redundant_experts
        if redundant > (most := self.experts * (topology.expert_groups - 1)):
            raise StartupError(
                f"--ep-num-redundant-experts {redundant} is past {most}, "
                "at which every rank holds every expert"
            )
        what = f"experts, {redundant} of them redundant," if redundant else "experts"
        return replace(
            self,
            held=topology.expert_group.divide(self.experts + redundant, what),
            expert=self.expert.shard(topology.expert_width),
            shared=self.shared and self.shared.shard(topology.moe),
        )

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {"gate.weight": (self.experts, hidden)}
        if self.biased_sigmoid:
            shapes["gate.e_score_correction_bias"] = (self.experts,)
        if self.shared is not None:
            shapes |= prefixed("shared_experts.", self.shared.shapes(hidden))
        for expert in range(self.held or self.experts):
            shapes |= prefixed(f"experts.{expert}.", self.expert.shapes(hidden))
        return shapes


class Moe:
    """The router names experts. Dispatchers and kernels see slots, as `placement` numbers them."""

    def __init__(
        self,
        config: MoeConfig,
        weights: Weights,
        topology: Topology,
        dispatch: Dispatcher,
        counted: bool,
        movable: bool,
    ) -> None:
        self._kernels = kernels = weights.kernels
        self._dispatch = dispatch
        self._gate = kernels.pack_matrix(weights.stack("gate"))
        bias = None
        if config.biased_sigmoid:
            bias = weights.constant(weights.read("gate.e_score_correction_bias"))
        self._router = RouterParameters(
            config.top_k, config.normalize, config.scale, bias, config.groups, config.kept_groups
        )
        held = config.held or config.experts
        group = topology.expert_group
        self._first_held = group.index * held
        self.placement = first_placement(config.experts, group.size, held)
        # Ranks that see the same rows must pick the same copies. Those with rows of their own
        # start from different ones, or a step of few rows would use only the first.
        self._first_turn = topology.rank if topology.dispatches else 0
        self._copies = None
        if movable or self.placement.size > config.experts:
            self._copies = self._list_copies().to(kernels.device)
        # How often the router has picked each expert. Of ranks that see the same rows, one counts.
        self.counts = torch.zeros(config.experts, dtype=torch.int64, device=kernels.device)
        self._is_counting = counted and topology.moe.index == 0

        def read_expert(index: int) -> GatedWeights:
            prefix = f"experts.{self.placement[group.index, index]}."
            return read_gated(weights.under(prefix, config.expert, topology.expert_width))

        self._experts = kernels.pack_experts(held, read_expert)
        self._limit = config.expert.limit
        self._shared = config.shared and Mlp(
            config.shared, weights.under("shared_experts.", config.shared, topology.moe)
        )

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache) -> Tensor:
        """Also called with no rows, as this rank's experts may serve other ranks' tokens."""
        if len(x):
            ids, weights = self._kernels.route(x, self._gate, self._router, rows.batch)
            shared = self._shared(x, rows, cache) if self._shared else None
        else:
            weights = x.new_empty((0, self._router.top_k), dtype=torch.float32)
            ids, shared = weights.int(), None
        if rows.is_real is not None:
            ids = torch.where(rows.is_real[:, None], ids, -1)
        if self._is_counting and len(x):
            self._kernels.count_experts(ids, self.counts, rows.batch)
        if self._copies is not None and len(x):
            ids = self._kernels.pick_copies(ids, self._copies, rows.batch)
        return self._dispatch(x, ids, weights, self._run_held_experts, shared, rows)

    @property
    def expert_tensors(self) -> tuple[Tensor, ...]:
        return self._kernels.expert_tensors(self._experts)

    def adopt(self, placement: np.ndarray) -> None:
        """Once the weights have moved. Captured steps follow, as no address changes."""
        assert self._copies is not None
        self.placement = placement
        self._copies.copy_(self._list_copies())

    def _list_copies(self) -> Tensor:
        return torch.from_numpy(list_copies(self.placement, self._first_turn))

    def _run_held_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, addend: Tensor | None, batch: Batch
    ) -> Tensor:
        if self._first_held:
            ids = ids - self._first_held
        return self._kernels.experts(x, self._experts, ids, weights, self._limit, addend, batch)
