"""Transcendental functions of a vector, good to a few units in the last place."""

from twinserve_kernels.cpu.kernel import inlined
from twinserve_kernels.cpu.simd import (
    Vector,
    fma,
    maximum,
    minimum,
    shift_into_exponent,
    splat,
    where,
)

LOWEST = -3.4028234663852886e38
"""The most negative finite float."""

_LOG2_E = 1.4426950408889634
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH
# Adding this rounds to an integer, and leaves the integer's biased exponent in the lowest byte.
_ROUNDER = 1.5 * 2**23 + 127


@inlined
def exp(x: Vector) -> Vector:
    """Exactly 1 at 0 and exactly 0 below -87. Saturates above 88."""
    bounded = minimum(88.0, maximum(-87.0, x))
    rounded = fma(bounded, _LOG2_E, _ROUNDER)
    exponent = rounded - _ROUNDER
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, bounded))
    series = fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = fma(fma(fma(fma(series, rest, 1 / 6), rest, 1 / 2), rest, 1.0), rest, 1.0)
    return where(x < -87.0, 0.0, series * shift_into_exponent(rounded))


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inlined
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@inlined
def softplus(x: Vector) -> Vector:
    """`max(x, 0) + log(1 + e)` for `e = exp(-|x|)`, where the log is `2 atanh(e / (2 + e))`."""
    small = exp(minimum(x, 0.0 - x))
    ratio = small / (2.0 + small)
    series = splat(0.0)
    for power in range(15, 0, -2):
        series = fma(series, ratio * ratio, 2 / power)
    return fma(series, ratio, maximum(0.0, x))
