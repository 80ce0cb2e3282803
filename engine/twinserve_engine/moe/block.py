"""A router, the experts that it picks from, and an optional expert that sees every token."""

from dataclasses import dataclass

from torch import Tensor

from twinserve_engine.layers.block import LayerCache, Shapes, Weights, prefixed
from twinserve_engine.layers.mlp import Mlp, MlpConfig, read_gated
from twinserve_kernels.batch import Batch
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

    def __post_init__(self) -> None:
        if self.experts % self.groups or self.kept_groups > self.groups:
            raise ValueError(
                f"cannot keep {self.kept_groups} of {self.groups} groups of {self.experts} experts"
            )
        if self.top_k > (eligible := self.experts // self.groups * self.kept_groups):
            raise ValueError(f"cannot pick {self.top_k} experts per token from {eligible}")

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {"gate.weight": (self.experts, hidden)}
        if self.biased_sigmoid:
            shapes["gate.e_score_correction_bias"] = (self.experts,)
        if self.shared is not None:
            shapes |= prefixed("shared_experts.", self.shared.shapes(hidden))
        for expert in range(self.experts):
            shapes |= prefixed(f"experts.{expert}.", self.expert.shapes(hidden))
        return shapes


class Moe:
    def __init__(self, config: MoeConfig, weights: Weights) -> None:
        self._kernels = weights.kernels
        self._gate = weights.matrix("gate")
        bias = None
        if config.biased_sigmoid:
            bias = weights.constant(weights.read("gate.e_score_correction_bias"))
        self._router = RouterParameters(
            config.top_k, config.normalize, config.scale, bias, config.groups, config.kept_groups
        )
        self._experts = weights.kernels.pack_experts(
            config.experts, lambda expert: read_gated(weights.under(f"experts.{expert}."))
        )
        self._limit = config.expert.limit
        self._shared = config.shared and Mlp(config.shared, weights.under("shared_experts."))

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        kernels = self._kernels
        ids, weights = kernels.route(x, self._gate, self._router, batch)
        shared = self._shared(x, batch, cache) if self._shared else None
        return kernels.experts(x, self._experts, ids, weights, self._limit, shared, batch)
