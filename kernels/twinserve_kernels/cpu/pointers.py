"""Raw memory for Numba code. Nothing here checks bounds or counts references.

A pointer is indexed and advanced in elements, as in C. `Rows` is a matrix with a row stride:
`x[row]` is a pointer, and `x + n` is the same matrix starting n elements later.
"""
# mypy: allow-untyped-defs

import operator
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
CACHE_LINE = 64


class RowsType(types.Type):
    def __init__(self) -> None:
        super().__init__("Rows")


FLOATS, ROWS = types.CPointer(types.float32), RowsType()

Bytes: TypeAlias = Annotated[Any, types.CPointer(types.uint8)]
Halves: TypeAlias = Annotated[Any, types.CPointer(types.uint16)]
Ints: TypeAlias = Annotated[Any, types.CPointer(types.int32)]
Words: TypeAlias = Annotated[Any, types.CPointer(types.int64)]
Floats: TypeAlias = Annotated[Any, FLOATS]
Pointers: TypeAlias = Annotated[Any, types.CPointer(FLOATS)]
Rows: TypeAlias = Annotated[Any, ROWS]


@register_model(RowsType)
class _RowsModel(models.StructModel):
    def __init__(self, manager, rows_type):
        super().__init__(manager, rows_type, [("data", FLOATS), ("stride", types.int64)])


def call_function(builder, name, result_type, *args):
    """Emits a call to an LLVM intrinsic or a function of the C library."""
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_prefetch(builder, address):
    read, all_levels, data = I32(0), I32(3), I32(1)
    address = builder.bitcast(address, I8.as_pointer())
    call_function(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, all_levels, data)


@intrinsic
def prefetch(_, pointer):
    """Starts loading a cache line. Any address will do, mapped or not."""
    return types.void(pointer), lambda _, builder, __, args: emit_prefetch(builder, args[0])


@intrinsic
def is_null(_, pointer):
    """Whether the host passed None."""
    return types.boolean(pointer), lambda _, builder, __, args: cgutils.is_null(builder, args[0])


@intrinsic
def no_ints(_):
    """A null pointer."""
    return types.CPointer(types.int32)(), lambda *_: I32.as_pointer()(None)


@intrinsic
def copy(_, target, source, count):
    def emit(context, builder, signature, args):
        cgutils.raw_memcpy(builder, *args, itemsize=4)

    return types.void(FLOATS, FLOATS, types.int64), emit


@intrinsic
def clear(_, target, count):
    def emit(context, builder, signature, args):
        cgutils.memset(builder, args[0], builder.mul(args[1], I64(4)), 0)

    return types.void(FLOATS, types.int64), emit


@intrinsic
def _advance(_, base, count):
    def emit(context, builder, signature, args):
        if base != ROWS:
            return builder.gep(args[0], [args[1]])
        data = builder.gep(builder.extract_value(args[0], 0), [args[1]])
        return builder.insert_value(args[0], data, 0)

    return base(base, types.int64), emit


@intrinsic
def _row(_, rows, index):
    def emit(context, builder, signature, args):
        data, stride = cgutils.unpack_tuple(builder, args[0], 2)
        return builder.gep(data, [builder.mul(stride, args[1])])

    return FLOATS(rows, types.int64), emit


@overload(operator.add)
def _add(base, count):
    if isinstance(base, types.CPointer | RowsType) and isinstance(count, types.Integer):
        return lambda base, count: _advance(base, count)
    return None


@overload(operator.getitem)
def _getitem(rows, index):
    return (lambda rows, index: _row(rows, index)) if rows == ROWS else None


def _stack_allocator(element):
    @intrinsic
    def allocate(_, count):
        def emit(context, builder, signature, args):
            memory = builder.alloca(context.get_data_type(element), args[0])
            memory.align = CACHE_LINE
            return memory

        return types.CPointer(element)(types.int64), emit

    return allocate


# Uninitialised scratch that lasts until the calling function returns. Never call one in a loop.
stack_floats = _stack_allocator(types.float32)
stack_ints = _stack_allocator(types.int32)
stack_pointers = _stack_allocator(FLOATS)


def _reinterpreter(source, result):
    def emit(context, builder, signature, args):
        return builder.bitcast(args[0], context.get_value_type(result))

    return intrinsic(lambda _, value: (result(source), emit))


as_floats = _reinterpreter(types.CPointer(types.uint8), FLOATS)
as_halves = _reinterpreter(types.CPointer(types.uint8), types.CPointer(types.uint16))
float_from_bits = _reinterpreter(types.uint32, types.float32)
as_bytes = _reinterpreter(FLOATS, types.CPointer(types.uint8))
bits_of_float = _reinterpreter(types.float32, types.uint32)
