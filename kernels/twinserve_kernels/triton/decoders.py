"""Turns a block of quantised weights into floats, inside whichever kernel multiplies by them."""

import triton
import triton.language as tl

from twinserve_kernels.quantized import Encoding

_INT8 = tl.constexpr(Encoding.INT8.value)
_FP8 = tl.constexpr(Encoding.FP8.value)
_INT4 = tl.constexpr(Encoding.INT4.value)


@triton.constexpr_function
def codes_per_byte(encoding):
    return Encoding(encoding).per_byte


@triton.jit
def decode(
    codes,
    scales,
    rows,
    real,
    start,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
):
    """fp32 [n, STEP]: the inputs from `start`, a multiple of STEP, of the matrix's `rows` [n, 1].

    It is zero past DEPTH, and in rows that are not `real`.
    """
    PER_BYTE: tl.constexpr = codes_per_byte(ENCODING)
    BYTES: tl.constexpr = DEPTH // PER_BYTE
    places = start // PER_BYTE + tl.arange(0, STEP // PER_BYTE)[None, :]
    inside = real & ((places < BYTES) | (DEPTH % STEP == 0))
    bits = tl.load(codes + rows * BYTES + places, inside, other=0x88 if ENCODING == _INT4 else 0)
    if PER_BYTE == 2:
        bits = tl.interleave(bits & 15, bits >> 4)
    # Small floats are read as fp16, with a larger exponent bias. Not every GPU has e4m3 itself.
    if ENCODING == _INT8:
        values = bits.to(tl.int8, bitcast=True).to(tl.float32)
    elif ENCODING == _INT4:
        values = bits.to(tl.float32) - 8.0
    elif ENCODING == _FP8:
        wide = bits.to(tl.uint16)
        values = _from_fp16_bits((wide & 0x80) << 8 | (wide & 0x7F) << 7) * 256.0
    else:
        wide = bits.to(tl.uint16)
        values = _from_fp16_bits((wide & 8) << 12 | (wide & 7) << 9) * 16384.0

    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    RUN: tl.constexpr = GROUP if GROUP < STEP else STEP
    groups = start // GROUP + tl.arange(0, STEP // RUN)[None, :]
    factors = tl.load(scales + rows * GROUPS + groups, real & (groups < GROUPS), other=0.0)
    runs = tl.reshape(values, (values.shape[0], STEP // RUN, RUN))
    return tl.reshape(runs * factors.to(tl.float32)[:, :, None], values.shape)


@triton.jit
def _from_fp16_bits(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
