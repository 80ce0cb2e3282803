"""Grouped-query attention."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from twinserve_engine.layers.block import KvShape, LayerCache, Rows, Shapes, Weights, bias_shapes
from twinserve_engine.layers.rotary import RotaryConfig
from twinserve_engine.ranks.topology import Sharding
from twinserve_kernels.parameters import GqaParameters


@dataclass(frozen=True)
class GqaConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: RotaryConfig
    # Of the per-head norms on queries and keys, where the model has them.
    head_norm_eps: float | None = None
    biased: bool = False

    @property
    def kv_shape(self) -> KvShape:
        return KvShape(self.kv_heads, 2 * self.head_dim)

    def shard(self, sharding: Sharding) -> Self:
        heads = sharding.divide(self.heads, "attention heads")
        if sharding.size % self.kv_heads == 0:
            return replace(self, heads=heads, kv_heads=1)
        return replace(self, heads=heads, kv_heads=sharding.divide(self.kv_heads, "KV heads"))

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {
            "q_proj.weight": (self.heads * self.head_dim, hidden),
            "k_proj.weight": (self.kv_heads * self.head_dim, hidden),
            "v_proj.weight": (self.kv_heads * self.head_dim, hidden),
            "o_proj.weight": (hidden, self.heads * self.head_dim),
        }
        if self.biased:
            shapes |= bias_shapes(shapes)
        if self.head_norm_eps is not None:
            shapes |= {"q_norm.weight": (self.head_dim,), "k_norm.weight": (self.head_dim,)}
        return shapes


class Gqa:
    def __init__(self, config: GqaConfig, weights: Weights, rotary: Tensor) -> None:
        self._kernels = weights.kernels
        self._qkv = weights.matrix("q_proj", "k_proj", "v_proj")
        self._output = weights.matrix("o_proj")
        eps = config.head_norm_eps
        self._parameters = GqaParameters(
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            scale=config.scale,
            rotary=rotary,
            query_norm=None if eps is None else weights.norm("q_norm", eps),
            key_norm=None if eps is None else weights.norm("k_norm", eps),
        )

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache) -> Tensor:
        kernels, batch = self._kernels, rows.batch
        qkv = kernels.linear(x, self._qkv, batch)
        attended = kernels.gqa(qkv, self._parameters, cache[0], batch)
        return kernels.linear(attended, self._output, batch)
