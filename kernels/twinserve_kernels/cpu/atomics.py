"""Atomic operations on 64-bit words, and ways to wait, for Numba code."""
# mypy: allow-untyped-defs

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from twinserve_kernels.cpu.pointers import I32, I64, call_function
from twinserve_kernels.cpu.target import IS_ARM, IS_X86


@intrinsic
def atomic_load(_, word):
    def emit(context, builder, signature, args):
        return builder.load_atomic(args[0], "acquire", align=8, typ=I64)

    return types.int64(word), emit


@intrinsic
def atomic_add(_, word, amount):
    def emit(context, builder, signature, args):
        builder.atomic_rmw("add", *args, "acq_rel")

    return types.void(word, types.int64), emit


@intrinsic
def compare_and_swap(_, word, expected, replacement):
    def emit(context, builder, signature, args):
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(word, types.int64, types.int64), emit


@intrinsic
def pause(_):
    """Tells the core that this is a spin loop."""

    def emit(context, builder, signature, args):
        if IS_X86:
            call_function(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:  # Its `yield` takes no time, so a count of spins would last almost none.
            call_function(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), emit


@intrinsic
def sched_yield(_):
    return types.int32(), lambda _, builder, __, args: call_function(builder, "sched_yield", I32)
