"""Products that every row takes part in. torch does the multiplying."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from twinserve_kernels.triton.blocks import below, swiglu
from twinserve_kernels.triton.launcher import Launcher
from twinserve_kernels.triton.weights import GatedBlocks

_ACTIVATION_BLOCK = 1024


def multiply_unrounded(x: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
    """`x @ matrix.T` into an fp32 `out`, with no rounding to a narrower type on the way."""
    # torch widens a product's output only on a GPU.
    if x.dtype == matrix.dtype != torch.float32 and x.device.type != "cpu":
        return torch.mm(x, matrix.T, out_dtype=torch.float32, out=out)
    return torch.mm(x.float(), matrix.float().T, out=out)


def mlp(launch: Launcher, x: Tensor, blocks: GatedBlocks, limit: float) -> Tensor:
    projected = linear(x, blocks.gate_up[0], blocks.gate_up_bias)
    rows, width = len(x), blocks.down.shape[2]
    activated = x.new_empty((rows, width))
    block = min(triton.next_power_of_2(width), _ACTIVATION_BLOCK)
    grid = rows, triton.cdiv(width, block)
    launch(_activate, grid, projected, activated, float(limit), WIDTH=width, BLOCK=block)
    return linear(activated, blocks.down[0], blocks.down_bias)


@triton.jit
def _activate(projected, activated, limit, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    inputs = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    outputs = first + tl.arange(0, BLOCK)[None, :]
    values = tl.load(projected + row * 2 * WIDTH + inputs, below(inputs, 2 * WIDTH))
    values = swiglu(values.to(tl.float32), limit)
    tl.store(activated + row * WIDTH + outputs, values, below(outputs, WIDTH))
