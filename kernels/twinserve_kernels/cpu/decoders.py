"""How a panel's numbers are stored, and the instructions that turn each kind into floats."""
# mypy: allow-untyped-defs

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from twinserve_kernels.cpu.kernel import compiled, inlined
from twinserve_kernels.cpu.pointers import F32, I8, I32
from twinserve_kernels.cpu.simd import (
    LANES,
    VECTOR,
    constant_lanes,
    emit_load,
    emit_widen_fp16,
    store,
)

FP32, BF16, FP16, INT8, FP8, INT4, FP4 = range(7)
PLAIN = FP32, BF16, FP16
BITS = {FP32: 32, BF16: 16, FP16: 16, INT8: 8, FP8: 8, INT4: 4, FP4: 4}

FLOAT_LANES = ir.VectorType(F32, LANES)
INT_LANES, _SHORTS = ir.VectorType(I32, LANES), ir.VectorType(ir.IntType(16), LANES)


@inlined
def shortfall(storage: int) -> float:
    """Small floats are read as fp16, whose exponent has a larger bias. This makes up for it."""
    return 2.0**8 if storage == FP8 else 2.0**14 if storage == FP4 else 1.0


def emit_decode(builder, storage, address, odd=False):
    """The LANES numbers at `address`. Four-bit codes of `odd` inputs are the bytes' high halves.

    INT8 alone stays in integers, a pair to a lane.
    """
    if storage == INT8:
        return emit_load(builder, address, ir.VectorType(I8, 2 * LANES))
    if storage == FP32:
        return emit_load(builder, address, FLOAT_LANES)
    if storage == FP16:
        return emit_widen_fp16(builder, emit_load(builder, address, _SHORTS))
    if storage == BF16:
        half = LANES // 2
        pairs = emit_load(builder, address, ir.VectorType(I32, half))
        low = builder.shl(pairs, constant_lanes([16] * half))
        high = builder.and_(pairs, constant_lanes([-1 << 16] * half))
        both = builder.shuffle_vector(low, high, constant_lanes(range(LANES)))
        return builder.bitcast(both, FLOAT_LANES)

    def each(operation, lanes, constant):
        return operation(lanes, lanes.type([constant] * LANES))

    codes = emit_load(builder, address, ir.VectorType(I8, LANES))
    if storage == INT4:
        both = builder.zext(codes, INT_LANES)
        code = each(builder.lshr, both, 4) if odd else each(builder.and_, both, 15)
        return builder.sitofp(each(builder.sub, code, 8), FLOAT_LANES)
    # The sign goes to the top bit, and the exponent to the low end of fp16's.
    top = each(builder.shl, builder.zext(codes, _SHORTS), 12 if storage == FP4 and not odd else 8)
    gap, fields = (1, 0xBF80) if storage == FP8 else (3, 0x8E00)
    return emit_widen_fp16(builder, each(builder.and_, each(builder.ashr, top, gap), fields))


def build_decoder(storage):
    """Returns `decode(address, odd)`, which is `emit_decode` for Numba code."""

    @intrinsic
    def decode(_, address, odd):
        def emit(context, builder, signature, args):
            halves = (emit_decode(builder, storage, args[0], each) for each in (True, False))
            return builder.select(args[1], *halves)

        return VECTOR(address, types.boolean), emit

    return decode


def build_expander(storage):
    """Returns `expand(codes, steps, out)`, which decodes an even number of panel steps to fp32."""
    decode, step_bytes = build_decoder(storage), LANES * BITS[storage] // 8
    odd_offset = LANES if BITS[storage] == 8 else 0

    @compiled
    def expand(codes, steps, out):
        for step in range(0, steps, 2):
            even = codes + step * step_bytes
            store(out + step * LANES, decode(even, False))
            store(out + (step + 1) * LANES, decode(even + odd_offset, True))

    return expand
