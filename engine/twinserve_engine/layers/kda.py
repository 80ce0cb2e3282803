"""Kimi delta attention: linear attention whose memory is a fixed-size state per sequence."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from twinserve_engine.layers.block import LayerCache, Rows, Shapes, StateShape, Weights
from twinserve_engine.ranks.topology import Sharding
from twinserve_kernels.parameters import KdaParameters


@dataclass(frozen=True)
class KdaConfig:
    heads: int
    head_dim: int
    conv_taps: int
    # Whether the decay and the output gate are projected through a bottleneck of head_dim.
    low_rank_gates: bool
    # None selects the unbounded softplus decay.
    lower_bound: float | None
    norm_eps: float

    @property
    def state_shape(self) -> StateShape:
        return StateShape(self.heads, self.head_dim, self.conv_taps - 1)

    def shard(self, sharding: Sharding) -> Self:
        return replace(self, heads=sharding.divide(self.heads, "KDA heads"))

    def shapes(self, hidden: int) -> Shapes:
        width = self.heads * self.head_dim
        shapes: Shapes = {
            "b_proj.weight": (self.heads, hidden),
            "A_log": (self.heads,),
            "dt_bias": (width,),
            "o_norm.weight": (self.head_dim,),
            "o_proj.weight": (hidden, width),
        }
        for part in "qkv":
            shapes[f"{part}_proj.weight"] = (width, hidden)
            shapes[f"{part}_conv1d.weight"] = (width, self.conv_taps)
        for gate in "fg":
            if self.low_rank_gates:
                shapes[f"{gate}_a_proj.weight"] = (self.head_dim, hidden)
                shapes[f"{gate}_b_proj.weight"] = (width, self.head_dim)
            else:
                shapes[f"{gate}_proj.weight"] = (width, hidden)
        return shapes


class Kda:
    def __init__(self, config: KdaConfig, weights: Weights) -> None:
        self._kernels = weights.kernels
        width = gate_width = config.heads * config.head_dim
        gates = "f_proj", "g_proj"
        self._gates_up = None
        if config.low_rank_gates:
            gates, gate_width = ("f_a_proj", "g_a_proj"), config.head_dim
            self._gates_up = weights.matrix("f_b_proj"), weights.matrix("g_b_proj")
        self._inputs = weights.matrix("q_proj", "k_proj", "v_proj", *gates, "b_proj")
        self._input_widths = [3 * width, gate_width, gate_width, config.heads]
        self._output = weights.matrix("o_proj")
        self._parameters = KdaParameters(
            heads=config.heads,
            head_dim=config.head_dim,
            conv_weight=weights.constant(weights.stack("q_conv1d", "k_conv1d", "v_conv1d").T),
            decay_rate=weights.constant(weights.read("A_log").to(torch.float64).exp()),
            decay_bias=weights.constant(weights.read("dt_bias")),
            lower_bound=config.lower_bound,
            output_norm=weights.norm("o_norm", config.norm_eps),
        )

    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache) -> Tensor:
        kernels, batch = self._kernels, rows.batch
        qkv, decay, gate, beta = kernels.linear(x, self._inputs, batch).split(self._input_widths, 1)
        if self._gates_up is not None:
            decay = kernels.linear(decay, self._gates_up[0], batch)
            gate = kernels.linear(gate, self._gates_up[1], batch)
        conv_state, recurrent_state = cache
        mixed = kernels.kda(
            qkv, decay, beta, gate, self._parameters, conv_state, recurrent_state, batch
        )
        return kernels.linear(mixed, self._output, batch)
