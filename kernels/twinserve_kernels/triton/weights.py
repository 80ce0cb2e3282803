"""The layouts of packed weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from twinserve_kernels.interface import GatedWeights
from twinserve_kernels.quantized import Encoding, Quantized, Weight

_MOST_EXPERTS = 1024


@dataclass(frozen=True, slots=True)
class Stack:
    """Matrices of one shape, in the activations' dtype or as `Quantized` describes."""

    values: Tensor  # [count, outputs, inputs], or the codes for that
    scales: Tensor | None = None  # [count, outputs, groups]
    encoding: Encoding | None = None
    group: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        count, outputs, stored = self.values.shape
        return count, outputs, stored * (self.encoding.per_byte if self.encoding else 1)

    @property
    def operands(self) -> tuple[Tensor, Tensor | None]:
        return self.values, self.scales

    @property
    def constants(self) -> dict[str, int]:
        return {"ENCODING": int(self.encoding or 0), "GROUP": self.group}


@dataclass(frozen=True, slots=True)
class Matrix:
    values: Tensor  # [outputs, inputs] in the activations' dtype, or the codes of `quantized`
    # What a router reads, since rounding its weights would change which experts it picks. This is
    # `values` itself unless the matrix came in another dtype and is small enough to be a router's.
    exact: Tensor
    bias: Tensor | None = None
    quantized: Stack | None = None


@dataclass(frozen=True, slots=True)
class GatedBlocks:
    """A stack of SwiGLU blocks. An MLP is a stack of one."""

    # [count, 2 * width, hidden]. Gate and up rows alternate, so that one product leaves both
    # halves of an activation in one thread.
    gate_up: Stack
    down: Stack  # [count, hidden, width]
    # Only an MLP has these.
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def pack_matrix(weight: Weight, device: torch.device, dtype: torch.dtype) -> Matrix:
    if isinstance(weight, Quantized):
        stack = _new_stack(1, len(weight), weight, device, dtype)
        _fill(stack, 0, slice(None), weight)
        return Matrix(stack.values[0], stack.values[0], quantized=stack)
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
            blocks = GatedBlocks(
                _new_stack(count, 2 * len(gate), gate, device, dtype),
                _new_stack(count, len(down), down, device, dtype),
            )
        _fill(blocks.gate_up, index, slice(0, None, 2), gate)
        _fill(blocks.gate_up, index, slice(1, None, 2), up)
        _fill(blocks.down, index, slice(None), down)
    return blocks


def _new_stack(
    count: int, outputs: int, like: Weight, device: torch.device, dtype: torch.dtype
) -> Stack:
    def room(stored: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return stored.new_empty((count, outputs, stored.shape[1]), device=device, dtype=dtype)

    if isinstance(like, Tensor):
        return Stack(room(like, dtype))
    return Stack(room(like.codes), room(like.scales), like.encoding, like.group)


def _fill(stack: Stack, index: int, rows: slice, weight: Weight) -> None:
    device = stack.values.device
    if isinstance(weight, Tensor):
        stack.values[index, rows] = weight.to(device)
    else:
        assert stack.scales is not None
        stack.values[index, rows] = weight.codes.to(device)
        stack.scales[index, rows] = weight.scales.to(device)
