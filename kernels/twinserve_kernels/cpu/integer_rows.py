"""Rows as 16-bit integers, by which INT8 weights multiply faster than by floats.

Such a row is a word for each pair of inputs, then a float for each group of inputs: its scale.
Rounding moves an input by at most 2^-16 of its group's largest, far less than INT8 moves a weight.
"""
# mypy: allow-untyped-defs

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from twinserve_kernels.cpu.decoders import INT_LANES
from twinserve_kernels.cpu.kernel import Kernel
from twinserve_kernels.cpu.pointers import FLOATS, I32, Rows, call_function
from twinserve_kernels.cpu.simd import (
    LANES,
    VECTOR,
    constant_lanes,
    emit_store,
    load_part,
    max_lanes,
    maximum,
    splat,
    sum_lanes,
)

LONGEST_GROUP = 256
"""The products of so many inputs still fit a 32-bit sum."""

_LARGEST = 2**15 - 1
_I16 = ir.IntType(16)


def words_in_row(inputs: int, group: int) -> int:
    """With slack for the last store, which is of a whole vector."""
    return inputs // 2 + -(-inputs // group) + LANES // 2


def emit_pair_products(builder, words, codes, sums):
    """Adds to each lane of `sums` the products of its two inputs with its two codes."""
    wide = ir.VectorType(I32, 2 * LANES)
    inputs = builder.bitcast(words, ir.VectorType(_I16, 2 * LANES))
    products = builder.mul(builder.sext(inputs, wide), builder.sext(codes, wide))
    even, odd = (
        builder.shuffle_vector(products, products, constant_lanes(range(first, 2 * LANES, 2)))
        for first in (0, 1)
    )
    return builder.add(sums, builder.add(even, odd))


@intrinsic
def _store_rounded(_, words, vector):
    def emit(context, builder, signature, args):
        rounded = call_function(builder, f"llvm.rint.v{LANES}f32", args[1].type, args[1])
        integers = builder.fptosi(rounded, INT_LANES)
        emit_store(builder, args[0], builder.trunc(integers, ir.VectorType(_I16, LANES)))

    return types.void(FLOATS, VECTOR), emit


@Kernel
def round_rows(row: int, x: Rows, inputs: int, group: int, out: Rows) -> None:
    """Last group first, since a short one is stored past its end, over the scales."""
    for index in range((inputs - 1) // group, -1, -1):
        start, end = index * group, min((index + 1) * group, inputs)
        peaks, nothing = splat(1e-30), splat(0.0)
        for i in range(start, end, LANES):
            part = load_part(x[row], i, end)
            peaks, nothing = maximum(maximum(part, 0.0 - part), peaks), nothing + part * 0.0
        peak = max_lanes(peaks)
        for i in range(start, end, LANES):
            _store_rounded(out[row] + i // 2, load_part(x[row], i, end) * (_LARGEST / peak))
        # An input that is not finite makes the scale NaN.
        out[row][inputs // 2 + index] = peak / _LARGEST + sum_lanes(nothing)
