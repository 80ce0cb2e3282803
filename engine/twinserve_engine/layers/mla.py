"""Multi-head latent attention: the cache holds one compressed vector per token for all heads."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from twinserve_engine.layers.block import KvShape, LayerCache, Rows, Shapes, Weights, prefixed
from twinserve_engine.layers.indexer import Indexer, IndexerConfig
from twinserve_engine.layers.rotary import RotaryConfig
from twinserve_engine.ranks.topology import Sharding
from twinserve_kernels.parameters import MlaParameters
from twinserve_kernels.quantized import Weight, concatenate, map_outputs


@dataclass(frozen=True)
class MlaConfig:
    heads: int
    query_rank: int | None
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    rotary: RotaryConfig | None
    output_gate: bool
    # Of both latent norms. In most families transformers fixes it, whatever rms_norm_eps is.
    norm_eps: float = 1e-6
    # Makes attention sparse. It needs a `query_rank`.
    indexer: IndexerConfig | None = None

    @property
    def kv_shape(self) -> KvShape:
        index_width = 2 * self.indexer.dim if self.indexer else 0
        return KvShape(1, self.latent_dim + self.rope_dim + index_width, index_width)

    def shard(self, sharding: Sharding) -> Self:
        """The latent has no head axis, so every rank of a replica keeps the whole KV cache."""
        return replace(self, heads=sharding.divide(self.heads, "attention heads"))

    def shapes(self, hidden: int) -> Shapes:
        query_width = self.heads * (self.nope_dim + self.rope_dim)
        shapes: Shapes = {
            "kv_a_proj_with_mqa.weight": (self.latent_dim + self.rope_dim, hidden),
            "kv_a_layernorm.weight": (self.latent_dim,),
            "kv_b_proj.weight": (self.heads * (self.nope_dim + self.value_dim), self.latent_dim),
            "o_proj.weight": (hidden, self.heads * self.value_dim),
        }
        if self.query_rank is None:
            shapes["q_proj.weight"] = (query_width, hidden)
        else:
            shapes["q_a_proj.weight"] = (self.query_rank, hidden)
            shapes["q_a_layernorm.weight"] = (self.query_rank,)
            shapes["q_b_proj.weight"] = (query_width, self.query_rank)
        if self.output_gate:
            shapes["g_proj.weight"] = (self.heads, hidden)
        if self.indexer:
            shapes |= prefixed("indexer.", self.indexer.shapes(hidden))
        return shapes


class Mla:
    def __init__(self, config: MlaConfig, weights: Weights, rotary: Tensor | None) -> None:
        self._kernels = kernels = weights.kernels
        low_rank = config.query_rank is not None
        query = weights.stored("q_b_proj" if low_rank else "q_proj")
        query = _split_rotary_pairs(query, config.heads, config.rope_dim)
        inputs = [
            weights.stored("q_a_proj") if low_rank else query,
            _split_rotary_pairs(weights.stored("kv_a_proj_with_mqa"), 1, config.rope_dim),
        ]
        if config.output_gate:
            inputs.append(weights.stored("g_proj"))
        self._input_widths = [len(part) for part in inputs]
        self._inputs = kernels.pack_matrix(concatenate(inputs))
        self._query_up = None
        if low_rank:
            norm = weights.norm("q_a_layernorm", config.norm_eps)
            self._query_up = norm, kernels.pack_matrix(query)
        up = weights.stack("kv_b_proj").unflatten(0, (config.heads, -1))
        self._latent_up = kernels.pack_latent_up(up[:, : config.nope_dim], up[:, config.nope_dim :])
        self._output = weights.matrix("o_proj")
        self._indexer = config.indexer and Indexer(
            config.indexer, weights.under("indexer.", config.indexer, Sharding())
        )
        self._parameters = MlaParameters(
            heads=config.heads,
            latent_dim=config.latent_dim,
            nope_dim=config.nope_dim,
            rope_dim=config.rope_dim,
            value_dim=config.value_dim,
            scale=config.scale,
            rotary=rotary,
            latent_norm=weights.norm("kv_a_layernorm", config.norm_eps),
        )

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache) -> Tensor:
        kernels, batch = self._kernels, rows.batch
        query, latent, *gates = kernels.linear(x, self._inputs, batch).split(self._input_widths, 1)
        selection = None
        if self._query_up is not None:
            norm, matrix = self._query_up
            query = kernels.norm(query, norm, batch)
            if self._indexer:
                selection = self._indexer(x, query, cache[0], batch)
            query = kernels.linear(query, matrix, batch)
        gate = gates[0] if gates else None
        attended = kernels.mla(
            query, latent, gate, self._latent_up, self._parameters, cache[0], batch, selection
        )
        return kernels.linear(attended, self._output, batch)


def _split_rotary_pairs(weight: Weight, heads: int, rope_dim: int) -> Weight:
    """Reorders the last `rope_dim` outputs of each head as evens, then odds.

    Checkpoints rotate adjacent channels together; kernels rotate the two halves.
    """

    def reorder(rows: Tensor) -> Tensor:
        by_head = rows.unflatten(0, (heads, -1))
        plain, rope = by_head.split([by_head.shape[1] - rope_dim, rope_dim], 1)
        return torch.cat([plain, rope[:, 0::2], rope[:, 1::2]], 1).flatten(0, 1)

    return map_outputs(weight, reorder)
