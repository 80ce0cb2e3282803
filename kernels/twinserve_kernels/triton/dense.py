"""Products that every row takes part in. torch does the multiplying, unless they are quantised."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from twinserve_kernels.triton.blocks import below, multiply_tile, swiglu
from twinserve_kernels.triton.experts import choose_tile_rows, product_constants
from twinserve_kernels.triton.launcher import Launcher
from twinserve_kernels.triton.weights import GatedBlocks, Stack

_ACTIVATION_BLOCK = 1024


def multiply_unrounded(x: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
    """`x @ matrix.T` into an fp32 `out`, with no rounding to a narrower type on the way."""
    # torch widens a product's output only on a GPU.
    if x.dtype == matrix.dtype != torch.float32 and x.device.type != "cpu":
        return torch.mm(x, matrix.T, out_dtype=torch.float32, out=out)
    return torch.mm(x.float(), matrix.float().T, out=out)


def multiply(
    launch: Launcher, x: Tensor, matrix: Stack, bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """By a stack of one. Only a quantised one takes an `out`."""
    if matrix.encoding is None:
        return linear(x, matrix.values[0], bias)
    rows, outputs = len(x), matrix.shape[1]
    if out is None:
        out = x.new_empty((rows, outputs))
    tile_rows = choose_tile_rows(rows / 2, x.itemsize)
    constants = product_constants(launch.gpu, tile_rows, matrix, x.itemsize)
    # Rows vary fastest, so that the tiles which share weights meet in the L2 cache.
    grid = triton.cdiv(rows, tile_rows), triton.cdiv(outputs, constants["COLUMNS"])
    launch(_quantized_tiles, grid, x, x.stride(0), *matrix.operands, bias, out, rows, **constants)
    return out


def mlp(launch: Launcher, x: Tensor, blocks: GatedBlocks, limit: float) -> Tensor:
    projected = multiply(launch, x, blocks.gate_up, blocks.gate_up_bias)
    rows, width = len(x), blocks.down.shape[2]
    activated = x.new_empty((rows, width))
    block = min(triton.next_power_of_2(width), _ACTIVATION_BLOCK)
    grid = rows, triton.cdiv(width, block)
    launch(_activate, grid, projected, activated, float(limit), WIDTH=width, BLOCK=block)
    return multiply(launch, activated, blocks.down, blocks.down_bias)


@triton.jit(do_not_specialize=["row_count"])
def _quantized_tiles(
    x,
    x_stride,
    codes,
    scales,
    bias,
    out,
    row_count,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, real = rows < row_count, below(columns, OUTPUTS)
    inputs = x + rows * x_stride
    total = multiply_tile(
        inputs, live, codes, columns, 0, OUTPUTS, DEPTH, DEPTH, STEP, scales, ENCODING, GROUP
    )
    if bias is not None:
        total += tl.load(bias + columns, real)[None, :]
    tl.store(out + rows[:, None] * OUTPUTS + columns[None, :], total, live[:, None] & real[None, :])


@triton.jit
def _activate(projected, activated, limit, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    inputs = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    outputs = first + tl.arange(0, BLOCK)[None, :]
    values = tl.load(projected + row * 2 * WIDTH + inputs, below(inputs, 2 * WIDTH))
    values = swiglu(values.to(tl.float32), limit)
    tl.store(activated + row * WIDTH + outputs, values, below(outputs, WIDTH))
