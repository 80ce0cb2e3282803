"""The register-tiled product under every matrix multiplication, attention's included.

A tile multiplies a few rows by one or more panels. A panel is [depth, LANES]: 16 columns of the
right-hand matrix. In bf16 a panel's columns are stored in the order 0, 8, 1, 9, ..., so that a
shift and a mask widen them to fp32.

Each output is a single running sum over the depth, in order. Its bits therefore depend neither on
the shape of the tile nor on the other rows in it.
"""
# mypy: allow-untyped-defs

from dataclasses import dataclass

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from twinserve_kernels.cpu.kernel import compiled
from twinserve_kernels.cpu.pointers import CACHE_LINE, F32, I8, I32, I64, emit_prefetch
from twinserve_kernels.cpu.simd import (
    LANES,
    constant_lanes,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    emit_widen_fp16,
)
from twinserve_kernels.cpu.target import CPU_FEATURES

TILE_ROWS = 6

FP32, BF16, FP16 = range(3)
"""How a panel's numbers are stored."""

# Vectors of sums that fit in registers beside the weights of several panels.
_ACCUMULATORS = 24 if "+avx512f" in CPU_FEATURES else 4


@dataclass(frozen=True)
class Tile:
    panels: int = 1
    storage: int = FP32
    transposed: bool = False

    def build(self):
        """Returns `multiply(rows, first, count, depth, panels, out, ahead, ahead_step)`.

        For r below `count`, which is 1 to TILE_ROWS, it sets

            out[r, p, :] = sum over k of rows[first + r][k] * panels[p, k, :]

        or the same with `rows[k][first + r]` if transposed. `rows` is a list of pointers.
        Meanwhile it prefetches from `ahead`, moving on `ahead_step` bytes for each k, and likewise
        a panel's size further on for each further panel.
        """

        @intrinsic
        def emit_tile(_, rows, first, count, depth, panels, out, ahead, ahead_step):
            index = types.int64
            signature = types.void(rows, index, index, index, panels, out, ahead, index)
            return signature, lambda _, builder, __, args: self._emit(builder, *args)

        @compiled
        def multiply(rows, first, count, depth, panels, out, ahead, ahead_step):
            emit_tile(rows, first, count, depth, panels, out, ahead, ahead_step)

        return multiply

    def _emit(self, builder, rows, first, count, *operands):
        for height in range(1, TILE_ROWS + 1):
            # Few rows take several panels at once, as one sum alone waits on its own latency.
            width = self.panels
            while width > 1 and height * width > _ACCUMULATORS:
                width //= 2
            with (
                builder.if_then(builder.icmp_signed("==", count, I64(height))),
                cgutils.for_range(builder, I64(self.panels // width)) as loop,
            ):
                start = builder.mul(loop.index, I64(width))
                columns = [builder.add(start, I64(p)) for p in range(width)]
                indices = [builder.add(first, I64(r)) for r in range(height)]
                self._emit_block(builder, rows, indices, columns, *operands)

    def _emit_block(self, builder, rows, indices, columns, depth, panels, out, ahead, ahead_step):
        def at(pointer, index, scale=1):
            return builder.gep(pointer, [builder.mul(index, I64(scale))])

        step_bytes = LANES * (4 if self.storage == FP32 else 2)
        offsets = [builder.mul(column, builder.mul(depth, I64(step_bytes))) for column in columns]
        panels, ahead = (builder.bitcast(p, I8.as_pointer()) for p in (panels, ahead))
        row_starts = [] if self.transposed else [builder.load(at(rows, r)) for r in indices]
        zeros = ir.VectorType(F32, LANES)(None)
        sums = [[cgutils.alloca_once_value(builder, zeros) for _ in columns] for _ in indices]

        def accumulate(k):
            weights = [self._load(builder, at(at(panels, o), k, step_bytes)) for o in offsets]
            if self.transposed:
                line = at(builder.load(at(rows, k)), indices[0])
                factors = [at(line, I64(r)) for r in range(len(indices))]
            else:
                factors = [at(start, k) for start in row_starts]
            for factor, row_sums in zip(factors, sums, strict=True):
                x = emit_splat(builder, builder.load(factor))
                for weight, total in zip(weights, row_sums, strict=True):
                    builder.store(emit_fma(builder, x, weight, builder.load(total)), total)

        # A turn of the loop takes one cache line of each panel: one step in fp32, otherwise two.
        steps = CACHE_LINE // step_bytes
        with cgutils.for_range(builder, builder.udiv(depth, I64(steps))) as loop:
            k = builder.mul(loop.index, I64(steps))
            for offset in offsets:
                emit_prefetch(builder, at(at(ahead, offset), builder.mul(k, ahead_step)))
            for step in range(steps):
                accumulate(builder.add(k, I64(step)))
            loop_body = builder.block
        _forbid_unrolling(loop_body.terminator)
        if steps == 2:
            with builder.if_then(builder.trunc(depth, ir.IntType(1))):
                accumulate(builder.sub(depth, I64(1)))

        for r, row_sums in enumerate(sums):
            for column, total in zip(columns, row_sums, strict=True):
                target = at(out, builder.add(column, I64(r * self.panels)), LANES)
                emit_store(builder, target, builder.load(total))

    def _load(self, builder, address):
        vector_type = ir.VectorType(F32, LANES)
        if self.storage == FP32:
            return emit_load(builder, address, vector_type)
        if self.storage == FP16:
            bits = emit_load(builder, address, ir.VectorType(ir.IntType(16), LANES))
            return emit_widen_fp16(builder, bits)
        half = LANES // 2
        pairs = emit_load(builder, address, ir.VectorType(I32, half))
        low = builder.shl(pairs, constant_lanes([16] * half))
        high = builder.and_(pairs, constant_lanes([-1 << 16] * half))
        both = builder.shuffle_vector(low, high, constant_lanes(range(LANES)))
        return builder.bitcast(both, vector_type)


def _forbid_unrolling(back_edge):
    """Unrolled further, a tile gains nothing and LLVM spills its sums."""
    module = back_edge.module
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    # A loop's metadata must start with a reference to itself.
    loop = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, option)
    back_edge.set_metadata("llvm.loop", loop)
