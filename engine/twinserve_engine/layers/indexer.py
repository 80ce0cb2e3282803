"""Picks the tokens that sparse MLA attends to. Every rank holds it whole, and picks alike."""

from dataclasses import dataclass

from torch import Tensor

from twinserve_engine.layers.block import Shapes, Weights
from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import IndexParameters, Selection

_KEY_NORM_EPS = 1e-6


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    dim: int
    group_size: int
    kept_tokens: int
    query_rank: int

    def __post_init__(self) -> None:
        if self.kept_tokens % self.group_size:
            raise ValueError(
                f"cannot keep {self.kept_tokens} tokens in groups of {self.group_size}"
            )

    def shapes(self, hidden: int) -> Shapes:
        return {
            "wq_b.weight": (self.heads * self.dim, self.query_rank),
            "weights_proj.weight": (self.heads, hidden),
            "wk.weight": (self.dim, hidden),
            "k_norm.weight": (self.dim,),
            "k_norm.bias": (self.dim,),
            "index_kpool_compress_gate": (self.dim, hidden),
            "index_kpool_compress_ape": (self.group_size, self.dim),
        }


class Indexer:
    def __init__(self, config: IndexerConfig, weights: Weights) -> None:
        self._kernels = weights.kernels
        self._query = weights.matrix("wq_b")
        gate = weights.kernels.pack_matrix(weights.read("index_kpool_compress_gate"))
        self._inputs = weights.matrix("weights_proj"), weights.matrix("wk"), gate
        self._parameters = IndexParameters(
            heads=config.heads,
            dim=config.dim,
            group_size=config.group_size,
            kept_groups=config.kept_tokens // config.group_size,
            key_norm=weights.norm("k_norm", _KEY_NORM_EPS),
            key_bias=weights.constant(weights.read("k_norm.bias")),
            place_bias=weights.constant(weights.read("index_kpool_compress_ape")),
        )

    def __call__(self, x: Tensor, query_latent: Tensor, cache: Tensor, batch: Batch) -> Selection:
        kernels = self._kernels
        query = kernels.linear(query_latent, self._query, batch)
        head_weights, key, gate = (kernels.linear(x, matrix, batch) for matrix in self._inputs)
        return kernels.select_tokens(query, head_weights, key, gate, self._parameters, cache, batch)
