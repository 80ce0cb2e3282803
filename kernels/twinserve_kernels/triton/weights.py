"""The layouts of packed weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from twinserve_kernels.interface import GatedWeights

_MOST_EXPERTS = 1024


@dataclass(frozen=True, slots=True)
class Matrix:
    values: Tensor  # [outputs, inputs] in the activations' dtype
    # What a router reads, since rounding its weights would change which experts it picks. This is
    # `values` itself unless the matrix came in another dtype and is small enough to be a router's.
    exact: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class GatedBlocks:
    """A stack of SwiGLU blocks. An MLP is a stack of one."""

    # [count, 2 * width, hidden]. Gate and up rows alternate, so that one product leaves both
    # halves of an activation in one thread.
    gate_up: Tensor
    down: Tensor  # [count, hidden, width]
    # Only an MLP has these.
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def pack_matrix(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Matrix:
    values = weight.to(device, dtype).contiguous()
    if weight.dtype == dtype or dtype == torch.float32 or len(weight) > _MOST_EXPERTS:
        return Matrix(values, values)
    return Matrix(values, weight.to(device, torch.float32).contiguous())


def pack_gated(
    count: int, load: Callable[[int], GatedWeights], device: torch.device, dtype: torch.dtype
) -> GatedBlocks:
    for index in range(count):
        gate, up, down = load(index)
        if index == 0:
            hidden, width = down.shape
            blocks = GatedBlocks(
                torch.empty((count, 2 * width, hidden), device=device, dtype=dtype),
                torch.empty((count, hidden, width), device=device, dtype=dtype),
            )
        blocks.gate_up[index, 0::2] = gate.to(device)
        blocks.gate_up[index, 1::2] = up.to(device)
        blocks.down[index] = down.to(device)
    return blocks
