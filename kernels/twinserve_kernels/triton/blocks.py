"""Pieces that several kernels share."""

import triton
import triton.language as tl

from twinserve_kernels.triton.decoders import codes_per_byte, decode
from twinserve_kernels.triton.launcher import Gpu


def register_budget(gpu: Gpu, registers: int) -> dict[str, int]:
    """A launch option. Without it, ptxas saves registers by making loads wait for one another."""
    return {} if gpu.is_amd else {"maxnreg": registers}


@triton.jit
def below(offsets, LIMIT: tl.constexpr):
    """The mask of a block's offsets, which compiles to nothing when blocks fill LIMIT exactly."""
    return (offsets < LIMIT) | (tl.constexpr(LIMIT) % offsets.numel == 0)


@triton.jit
def swiglu(projected, limit):
    """[rows, n] from fp32 [rows, 2 * n], in which gate and up alternate."""
    gate, up = tl.split(tl.reshape(projected, (projected.shape[0], projected.shape[1] // 2, 2)))
    return tl.minimum(gate * tl.sigmoid(gate), limit) * tl.minimum(tl.maximum(up, -limit), limit)


@triton.jit
def select_matrix(
    values,
    scales,
    index,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Where one matrix of a stack starts, and its scales. A plain one stands in for its own."""
    if ENCODING:
        matrix = values + index * OUTPUTS * (DEPTH // codes_per_byte(ENCODING))
        factors = scales + index * OUTPUTS * ((DEPTH + GROUP - 1) // GROUP)
    else:
        matrix = values + index * OUTPUTS * DEPTH
        factors = matrix
    return matrix, factors


@triton.jit
def multiply_tile(
    rows,
    live,
    matrix,
    columns,
    first,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    scales=None,
    ENCODING: tl.constexpr = 0,
    GROUP: tl.constexpr = 0,
):
    """The fp32 products of `rows`, a vector of pointers, with matrix[columns] of [OUTPUTS, DEPTH].

    The sums cover SPAN inputs from `first` on. Rows that are not `live` are not read. With an
    ENCODING, the matrix holds codes.
    """
    steps = first + tl.arange(0, STEP)
    inputs = rows[:, None] + steps[None, :]
    weights = matrix + (columns[None, :] * DEPTH + steps[:, None])
    real = below(columns, OUTPUTS)
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, SPAN, STEP):
        inside = (start + steps < DEPTH) | (SPAN % STEP == 0 and DEPTH % SPAN == 0)
        x = tl.load(inputs + start, live[:, None] & inside[None, :], other=0.0)
        if ENCODING:
            block = decode(
                matrix,
                scales,
                columns[:, None],
                real[:, None],
                first + start,
                DEPTH,
                STEP,
                ENCODING,
                GROUP,
            )
            weight = tl.trans(block.to(x.dtype))
        else:
            weight = tl.load(weights + start, inside[:, None] & real[None, :], other=0.0)
        total = tl.dot(x.to(weight.dtype), weight, total, input_precision="ieee")
    return total
