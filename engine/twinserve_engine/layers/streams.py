"""Hyper-connections: each block reads a mix of several residual streams, and remixes them."""

from dataclasses import dataclass

import torch

from twinserve_engine.layers.block import Shapes, Weights
from twinserve_kernels.interface import Packed
from twinserve_kernels.parameters import STREAMS, StreamParameters

# The widths of pre, post and comb, each of which has one scale.
_PARTS = STREAMS, STREAMS, STREAMS * STREAMS


@dataclass(frozen=True)
class StreamsConfig:
    """See `StreamParameters`."""

    eps: float
    rounds: int

    def shapes(self, hidden: int) -> Shapes:
        gates = sum(_PARTS)
        return {"fn": (gates, STREAMS * hidden), "base": (gates,), "scale": (len(_PARTS),)}


def read_connection(config: StreamsConfig, weights: Weights) -> tuple[Packed, StreamParameters]:
    scales = zip(weights.constant(weights.read("scale")), _PARTS, strict=True)
    scale = torch.cat([value.expand(width) for value, width in scales])
    base = weights.constant(weights.read("base"))
    matrix = weights.kernels.pack_matrix(weights.read("fn"))
    return matrix, StreamParameters(scale, base, config.eps, config.rounds)
