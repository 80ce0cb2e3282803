"""Tokens in and out of an FP8 cache. A code is a sign, 4 bits of exponent and 3 of mantissa."""

from numba import float32, int64

from twinserve_kernels.cpu.decoders import FP8, build_decoder, shortfall
from twinserve_kernels.cpu.kernel import compiled
from twinserve_kernels.cpu.pointers import Floats, as_bytes, bits_of_float, stack_floats
from twinserve_kernels.cpu.simd import LANES, store, store_part

_LARGEST = 448.0
_LEAST_NORMAL = 2.0**-6
_SUBNORMAL_STEP = 2.0**-9
# The difference between the biases of fp32's exponent and this one's, in a code's position.
_REBIAS = (127 - 7) << 3

_decode = build_decoder(FP8)


@compiled
def narrow(target: Floats, source: Floats, count: int) -> None:
    codes = as_bytes(target)
    for i in range(count):
        size = abs(source[i]) if abs(source[i]) < _LARGEST else float32(_LARGEST)
        if size < _LEAST_NORMAL:  # The sum's last place is one step, so adding rounds to steps.
            code = int64(bits_of_float(size + float32(_SUBNORMAL_STEP * 2**23))) & 0xF
        else:
            bits = int64(bits_of_float(size))
            code = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - _REBIAS
        codes[i] = code | (int64(bits_of_float(source[i])) >> 24 & 0x80)


@compiled
def widen(target: Floats, source: Floats, count: int) -> None:
    whole = count // LANES * LANES
    for i in range(0, whole, LANES):
        store(target + i, _decode(as_bytes(source) + i, False) * shortfall(FP8))
    if whole < count:  # A vector's worth of codes would reach past the cache's end.
        rest = as_bytes(stack_floats(LANES // 4))
        for i in range(LANES):
            rest[i] = as_bytes(source)[min(whole + i, count - 1)]
        store_part(target, whole, count, _decode(rest, False) * shortfall(FP8))
