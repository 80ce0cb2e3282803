"""What every block declares, and what it is built from and called with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from twinserve_engine.ranks.topology import Sharding
from twinserve_kernels.batch import Batch
from twinserve_kernels.interface import Kernels, Packed
from twinserve_kernels.parameters import Norm
from twinserve_kernels.quantized import Weight, concatenate, dequantize

Shapes: TypeAlias = dict[str, tuple[int, ...]]
"""Tensor shapes by name."""

LayerCache: TypeAlias = tuple[Tensor, ...]
"""A block's share of the pool: (KV pages,), (conv state, recurrent state), or nothing."""


@dataclass(frozen=True)
class KvShape:
    """What attention keeps per token."""

    heads: int
    width: int
    # How many of the last channels an FP8 cache leaves unrounded: sparse attention's index, in
    # which a small error would change the tokens that are picked.
    exact_width: int = 0


@dataclass(frozen=True)
class StateShape:
    """What KDA keeps per sequence."""

    heads: int
    head_dim: int
    conv_history: int

    @cached_property
    def conv(self) -> tuple[int, int]:
        return self.conv_history, 3 * self.heads * self.head_dim

    @cached_property
    def recurrent(self) -> tuple[int, int, int]:
        return self.heads, self.head_dim, self.head_dim


@dataclass(frozen=True)
class Rows:
    """The token rows that a block is called on."""

    batch: Batch
    # [T] bool, where pad rows lie among the batch's live ones.
    is_real: Tensor | None
    # How many of the step's rows each rank of the worker owns.
    rank_counts: Sequence[int]


class WeightSource(Protocol):
    shapes: Shapes

    def read(self, name: str, cut: tuple[slice, ...]) -> Weight:
        """Reads no more of the tensor than `cut` selects."""


class DeclaresShapes(Protocol):
    def shapes(self, hidden: int) -> Shapes: ...


@dataclass(frozen=True)
class Weights:
    """This rank's share of one block's tensors, and the forms in which kernels take them."""

    source: WeightSource
    kernels: Kernels
    hidden: int
    prefix: str = ""
    shapes: Shapes = field(default_factory=dict)
    sharding: Sharding = field(default_factory=Sharding)

    def under(self, prefix: str, shard: DeclaresShapes, sharding: Sharding) -> "Weights":
        shapes = shard.shapes(self.hidden)
        return replace(self, prefix=self.prefix + prefix, shapes=shapes, sharding=sharding)

    def read(self, name: str) -> Tensor:
        """Expanded, if it is quantised."""
        return dequantize(self._read_as_stored(name))

    def _read_as_stored(self, name: str) -> Weight:
        """A tensor is cut along whichever axis is shorter in this rank's share.

        With fewer pieces than ranks, as for few KV heads, neighbouring ranks get the same one.
        """
        cut = []
        for whole, own in zip(
            self.source.shapes[self.prefix + name], self.shapes[name], strict=True
        ):
            piece = self.sharding.index * -(-whole // own) // self.sharding.size
            cut.append(slice(piece * own, (piece + 1) * own))
        return self.source.read(self.prefix + name, tuple(cut))

    def stack(self, *modules: str) -> Tensor:
        """`stored`, expanded if it is quantised."""
        return dequantize(self.stored(*modules))

    def stored(self, *modules: str) -> Weight:
        """The modules' matrices as one, so that a single product yields all their outputs."""
        return concatenate([self._read_as_stored(f"{module}.weight") for module in modules])

    def matrix(self, *modules: str) -> Packed:
        bias = None
        if f"{modules[0]}.bias" in self.shapes:
            bias = torch.cat([self.bias(module) for module in modules])
        return self.kernels.pack_matrix(self.stored(*modules), bias)

    def bias(self, module: str) -> Tensor:
        """Where ranks divide a matrix's inputs, their outputs are summed, so only one adds it."""
        bias, matrix = self.read(f"{module}.bias"), f"{module}.weight"
        is_summed = self.shapes[matrix][1] < self.source.shapes[self.prefix + matrix][1]
        return torch.zeros_like(bias) if is_summed and self.sharding.index else bias

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kernels.device, torch.float32).contiguous()

    def norm(self, module: str, eps: float) -> Norm:
        return Norm(self.constant(self.read(f"{module}.weight")), eps)


class Block(Protocol):
    def __call__(self, x: Tensor, rows: Rows, cache: LayerCache) -> Tensor:
        """[T, hidden] from the normalised [T, hidden]."""


def prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def bias_shapes(matrices: Shapes) -> Shapes:
    return {name.removesuffix("weight") + "bias": shape[:1] for name, shape in matrices.items()}
