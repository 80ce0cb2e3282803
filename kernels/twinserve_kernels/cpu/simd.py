"""A vector of 16 floats for Numba code, which LLVM maps onto the registers of any processor.

Arithmetic and comparisons work lane by lane, and a scalar operand stands for 16 copies of itself.
Nothing is reassociated, so a lane's result depends only on that lane's inputs.
"""
# mypy: allow-untyped-defs

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from twinserve_kernels.cpu.pointers import F32, FLOATS, I32, I64, call_function
from twinserve_kernels.cpu.target import CPU_FEATURES, IS_X86

LANES = 16

Vector: TypeAlias = Any


class _LanesType(types.Type):
    def __init__(self, element: ir.Type) -> None:
        self.llvm_type = ir.VectorType(element, LANES)
        super().__init__(f"Lanes({element})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager, lanes_type):
        super().__init__(manager, lanes_type, lanes_type.llvm_type)


VECTOR, _MASK = _LanesType(F32), _LanesType(ir.IntType(1))


def constant_lanes(values):
    values = list(values)
    return ir.VectorType(I32, len(values))(values)


def emit_splat(builder, scalar):
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, constant_lanes([0] * LANES))


def emit_fma(builder, a, b, c):
    """Fused everywhere on a processor that can fuse, and nowhere on one that cannot."""
    return call_function(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_load(builder, pointer, vector_type):
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=4)


def emit_store(builder, pointer, vector):
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


def emit_widen_fp16(builder, bits, in_hardware=not IS_X86 or "+f16c" in CPU_FEATURES):
    """A vector of fp16 bit patterns as floats. Exact for every finite value."""
    floats = ir.VectorType(F32, LANES)
    if in_hardware:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), floats)
    # LLVM would call a library that the process may lack. This moves the sign, exponent and
    # mantissa into place, then corrects the exponent's bias.
    moved = builder.shl(builder.sext(bits, ir.VectorType(I32, LANES)), constant_lanes([13] * LANES))
    moved = builder.and_(moved, constant_lanes([~0x70000000] * LANES))
    return builder.fmul(builder.bitcast(moved, floats), floats([2.0**112] * LANES))


@intrinsic
def float_from_fp16(_, bits):
    def emit(context, builder, signature, args):
        widened = emit_widen_fp16(builder, emit_splat(builder, args[0]))
        return builder.extract_element(widened, I32(0))

    return types.float32(types.uint16), emit


def _lanewise(emit):
    """Turns `emit(builder, *vectors)` into a lowering that also accepts scalars."""

    def lower(context, builder, signature, args):
        def widen(value, kind):
            if isinstance(kind, _LanesType):
                return value
            return emit_splat(builder, context.cast(builder, value, kind, types.float32))

        return emit(builder, *map(widen, args, signature.args))

    return lower


def _define_operator(function, result, emit):
    type_callable(function)(lambda _: lambda a, b: result if VECTOR in (a, b) else None)
    for operands in ((VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)):
        lower_builtin(function, *operands)(_lanewise(emit))


_define_operator(operator.add, VECTOR, ir.IRBuilder.fadd)
_define_operator(operator.iadd, VECTOR, ir.IRBuilder.fadd)
_define_operator(operator.sub, VECTOR, ir.IRBuilder.fsub)
_define_operator(operator.mul, VECTOR, ir.IRBuilder.fmul)
_define_operator(operator.truediv, VECTOR, ir.IRBuilder.fdiv)
_define_operator(operator.lt, _MASK, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define_operator(operator.ge, _MASK, lambda builder, a, b: builder.fcmp_ordered(">=", a, b))


def _emit_maximum(builder, a, b):
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_minimum(builder, a, b):
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@intrinsic
def splat(_, value):
    return VECTOR(value), _lanewise(lambda _, vector: vector)


@intrinsic
def fma(_, a, b, c):
    """`a * b + c`."""
    return VECTOR(a, b, c), _lanewise(emit_fma)


@intrinsic
def where(_, mask, a, b):
    return VECTOR(mask, a, b), _lanewise(ir.IRBuilder.select)


@intrinsic
def any_lane(_, mask):
    def emit(builder, mask):
        bits = builder.bitcast(mask, ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), _lanewise(emit)


@intrinsic
def maximum(_, a, b):
    """Gives `b` where either is NaN."""
    return VECTOR(a, b), _lanewise(_emit_maximum)


@intrinsic
def minimum(_, a, b):
    """Gives `b` where either is NaN."""
    return VECTOR(a, b), _lanewise(_emit_minimum)


@intrinsic
def shift_into_exponent(_, x):
    """The float whose exponent field is the lowest byte of `x`, and whose mantissa is 0."""

    def emit(builder, x):
        shift = constant_lanes([23] * LANES)
        return builder.bitcast(builder.shl(builder.bitcast(x, shift.type), shift), x.type)

    return VECTOR(x), _lanewise(emit)


def _reduction(combine):
    def emit(builder, x):
        for distance in (8, 4, 2, 1):
            partners = constant_lanes(lane ^ distance for lane in range(LANES))
            x = combine(builder, x, builder.shuffle_vector(x, x, partners))
        return builder.extract_element(x, I32(0))

    return intrinsic(lambda _, x: (types.float32(x), _lanewise(emit)))


sum_lanes = _reduction(ir.IRBuilder.fadd)
max_lanes = _reduction(_emit_maximum)


@intrinsic
def load(_, pointer):
    def emit(context, builder, signature, args):
        return emit_load(builder, args[0], VECTOR.llvm_type)

    return VECTOR(FLOATS), emit


@intrinsic
def store(_, pointer, vector):
    return types.void(FLOATS, VECTOR), lambda _, builder, __, args: emit_store(builder, *args)


def _emit_lanes_below(builder, count):
    limit = emit_splat(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", constant_lanes(range(LANES)), limit)


@intrinsic
def store_column(_, pointer, vector):
    """Stores down a column of a matrix whose rows are vectors."""

    def emit(context, builder, signature, args):
        for lane in range(LANES):
            target = builder.gep(args[0], [I64(lane * LANES)])
            builder.store(builder.extract_element(args[1], I32(lane)), target)

    return types.void(FLOATS, VECTOR), emit


@intrinsic
def load_four_columns(_, pointer, stride):
    """The first four columns of 16 rows that are `stride` apart, as four vectors."""

    def emit(context, builder, signature, args):
        def row(index):
            start = builder.gep(args[0], [builder.mul(args[1], I64(index))])
            return emit_load(builder, start, ir.VectorType(F32, 4))

        def join(a, b):
            return builder.shuffle_vector(a, b, constant_lanes(range(2 * a.type.count)))

        def interleave(a, b, *order):
            # Within each group of four lanes, which is the cheap kind of shuffle everywhere.
            return builder.shuffle_vector(
                a, b, constant_lanes(group + i for group in range(0, LANES, 4) for i in order)
            )

        a, b, c, d = (
            join(join(row(i), row(i + 4)), join(row(i + 8), row(i + 12))) for i in range(4)
        )
        columns = []
        for i in (0, 2):
            order = i, LANES + i, i + 1, LANES + i + 1
            top, bottom = interleave(a, b, *order), interleave(c, d, *order)
            columns += (interleave(top, bottom, j, j + 1, LANES + j, LANES + j + 1) for j in (0, 2))
        return cgutils.pack_array(builder, columns)

    return types.UniTuple(VECTOR, 4)(FLOATS, types.int64), emit


@intrinsic
def load_part(_, row, start, end):
    """`row[start:end]`, cut or padded with zeros to a vector. Reads nothing from `end` on."""

    def emit(context, builder, signature, args):
        pointer, count = builder.gep(args[0], [args[1]]), builder.sub(args[2], args[1])
        zeros = VECTOR.llvm_type(None)
        result = cgutils.alloca_once(builder, zeros.type)
        is_whole = builder.icmp_signed(">=", count, I64(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(emit_load(builder, pointer, zeros.type), result)
            with partial:
                operands = pointer, I32(4), _emit_lanes_below(builder, count), zeros
                name = f"llvm.masked.load.v{LANES}f32.p0"
                builder.store(call_function(builder, name, zeros.type, *operands), result)
        return builder.load(result)

    return VECTOR(FLOATS, types.int64, types.int64), emit


@intrinsic
def store_part(_, row, start, end, vector):
    """The reverse of `load_part`. Writes nothing from `end` on."""

    def emit(context, builder, signature, args):
        pointer, count = builder.gep(args[0], [args[1]]), builder.sub(args[2], args[1])
        is_whole = builder.icmp_signed(">=", count, I64(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                emit_store(builder, pointer, args[3])
            with partial:
                operands = args[3], pointer, I32(4), _emit_lanes_below(builder, count)
                call_function(
                    builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *operands
                )

    return types.void(FLOATS, types.int64, types.int64, VECTOR), emit
