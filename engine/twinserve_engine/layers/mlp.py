"""The SwiGLU feed-forward block: a dense layer, a shared expert or one routed expert."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from twinserve_engine.layers.block import LayerCache, Rows, Shapes, Weights, bias_shapes
from twinserve_engine.ranks.topology import Sharding
from twinserve_kernels.interface import GatedWeights


@dataclass(frozen=True)
class MlpConfig:
    width: int
    # Clamps the activated gate and the up projection.
    limit: float = math.inf
    biased: bool = False

    def shard(self, sharding: Sharding) -> Self:
        return replace(self, width=sharding.divide(self.width, "feed-forward channels"))

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {
            "gate_proj.weight": (self.width, hidden),
            "up_proj.weight": (self.width, hidden),
            "down_proj.weight": (hidden, self.width),
        }
        return shapes | bias_shapes(shapes) if self.biased else shapes


def read_gated(weights: Weights) -> GatedWeights:
    return weights.stored("gate_proj"), weights.stored("up_proj"), weights.stored("down_proj")


class Mlp:
    def __init__(self, config: MlpConfig, weights: Weights) -> None:
        self._kernels = weights.kernels
        biases = None
        if config.biased:
            biases = weights.bias("gate_proj"), weights.bias("up_proj"), weights.bias("down_proj")
        self._weights = weights.kernels.pack_mlp(read_gated(weights), biases)
        self._limit = config.limit

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache) -> Tensor:
        return self._kernels.mlp(x, self._weights, self._limit, rows.batch)
