"""Tokens in and out of an FP8 cache. A code is a sign, 4 bits of exponent and 3 of mantissa."""

from numba import float32, int64, uint32

from twinserve_kernels.cpu.kernel import compiled
from twinserve_kernels.cpu.pointers import Floats, as_bytes, bits_of_float, float_from_bits

_LARGEST = 448.0
_LEAST_NORMAL = 2.0**-6
_SUBNORMAL_STEP = 2.0**-9
# The difference between the biases of fp32's exponent and this one's, in a code's position.
_REBIAS = (127 - 7) << 3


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
    codes = as_bytes(source)
    for i in range(count):
        code = int64(codes[i]) & 0x7F
        normal = float_from_bits(uint32((code + _REBIAS) << 20))
        size = float32(code) * float32(_SUBNORMAL_STEP) if code < 8 else normal
        target[i] = -size if codes[i] > 0x7F else size
