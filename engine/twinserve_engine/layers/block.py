"""What every block declares, and what it is built from and called with."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from twinserve_kernels.batch import Batch
from twinserve_kernels.interface import Kernels, Packed
from twinserve_kernels.parameters import Norm

Shapes: TypeAlias = dict[str, tuple[int, ...]]
"""Tensor shapes by name."""

LayerCache: TypeAlias = tuple[Tensor, ...]
"""A block's share of the pool: (KV pages,), (conv state, recurrent state), or nothing."""


@dataclass(frozen=True)
class KvShape:
    """What attention keeps per token."""

    heads: int
    width: int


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


class WeightSource(Protocol):
    def read(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class Weights:
    """The tensors under one name prefix, and the forms in which kernels take them."""

    source: WeightSource
    kernels: Kernels
    prefix: str = ""

    def under(self, prefix: str) -> "Weights":
        return Weights(self.source, self.kernels, self.prefix + prefix)

    def read(self, name: str) -> Tensor:
        return self.source.read(self.prefix + name)

    def stack(self, *modules: str) -> Tensor:
        """The modules' matrices as one, so that a single product yields all their outputs."""
        parts = [self.read(f"{module}.weight") for module in modules]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def matrix(self, *modules: str) -> Packed:
        return self.kernels.pack_matrix(self.stack(*modules))

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kernels.device, torch.float32).contiguous()

    def norm(self, module: str, eps: float) -> Norm:
        return Norm(self.constant(self.read(f"{module}.weight")), eps)


class Block(Protocol):
    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """[T, hidden] from the normalised [T, hidden]."""


def prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}
