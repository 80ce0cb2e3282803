"""RMS norms."""

import math
from typing import NamedTuple

from twinserve_kernels.cpu.kernel import Kernel, compiled
from twinserve_kernels.cpu.pointers import Floats, Rows, is_null
from twinserve_kernels.cpu.simd import LANES, fma, load_part, splat, store_part, sum_lanes


class Norm(NamedTuple):
    weight: Floats
    eps: float


@compiled
def sum_of_squares(x: Floats, width: int) -> float:
    total = splat(0.0)
    for i in range(0, width, LANES):
        part = load_part(x, i, width)
        total = fma(part, part, total)
    return sum_lanes(total)


@compiled
def normalize(x: Floats, width: int, norm: Norm, out: Floats) -> None:
    """`out` may be `x`."""
    scale = 1 / math.sqrt(sum_of_squares(x, width) / width + norm.eps)
    for i in range(0, width, LANES):
        result = load_part(x, i, width) * scale * load_part(norm.weight, i, width)
        store_part(out, i, width, result)


@compiled
def add_scaled(total: Floats, x: Floats, scale: float, width: int) -> None:
    for i in range(0, width, LANES):
        store_part(total, i, width, fma(load_part(x, i, width), scale, load_part(total, i, width)))


@Kernel
def add_norm(
    row: int, x: Rows, update: Rows, scale: float, width: int, norm: Norm, out: Rows
) -> None:
    """`update` may be None."""
    if not is_null(update[0]):
        add_scaled(x[row], update[row], scale, width)
    normalize(x[row], width, norm, out[row])
