"""The register-tiled product under every matrix multiplication, attention's included.

A tile multiplies a few rows by one or more panels. A panel is [depth, LANES]: 16 columns of the
right-hand matrix. In bf16 a panel's columns are stored in the order 0, 8, 1, 9, ..., so that a
shift and a mask widen them to fp32.

Each output is a single running sum over the depth, in order, or for quantised panels a running sum
of such sums, one for each group, times their scales. Its bits therefore depend neither on the shape
of the tile nor on the other rows in it.

INT8 panels are [depth / 2, LANES, 2], and are multiplied in integers by `integer_rows`.
"""
# mypy: allow-untyped-defs

from dataclasses import dataclass

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from twinserve_kernels.cpu.decoders import (
    BITS,
    FLOAT_LANES,
    FP32,
    INT8,
    INT_LANES,
    PLAIN,
    emit_decode,
)
from twinserve_kernels.cpu.integer_rows import emit_pair_products
from twinserve_kernels.cpu.kernel import compiled
from twinserve_kernels.cpu.pointers import CACHE_LINE, F32, I8, I64, emit_prefetch
from twinserve_kernels.cpu.simd import LANES, emit_fma, emit_load, emit_splat, emit_store
from twinserve_kernels.cpu.target import CPU_FEATURES
from twinserve_kernels.quantized import INPUTS_MULTIPLE

TILE_ROWS = 6

# Vectors of sums that fit in registers beside the weights of several panels.
_ACCUMULATORS = 24 if "+avx512f" in CPU_FEATURES else 4


@dataclass(frozen=True)
class Tile:
    panels: int = 1
    storage: int = FP32
    transposed: bool = False
    scaled: bool = False

    def build(self):
        """Returns `multiply(rows, first, count, depth, panels, out, ahead, ahead_step)`.

        For r below `count`, which is 1 to TILE_ROWS, it sets

            out[r, p, :] = sum over k of rows[first + r][k] * panels[p, k, :]

        or the same with `rows[k][first + r]` if transposed. `rows` is a list of pointers.
        Meanwhile it prefetches from `ahead`, moving on `ahead_step` bytes for each k, and likewise
        a panel's size further on for each further panel.

        If `scaled`, there is a last argument, `(scales, their storage, group, shortfall)`. The
        scales are panels too, [p, groups, LANES], and each is multiplied by `shortfall`.
        """
        if self.scaled:
            return self._build_scaled()

        @intrinsic
        def emit_tile(_, rows, first, count, depth, panels, out, ahead, ahead_step):
            index = types.int64
            signature = types.void(rows, index, index, index, panels, out, ahead, index)
            return signature, lambda _, builder, __, args: self._emit(builder, *args)

        @compiled
        def multiply(rows, first, count, depth, panels, out, ahead, ahead_step):
            emit_tile(rows, first, count, depth, panels, out, ahead, ahead_step)

        return multiply

    def _build_scaled(self):
        @intrinsic
        def emit_tile(_, rows, first, count, depth, panels, out, ahead, ahead_step, scaling):
            index = types.int64
            signature = types.void(rows, index, index, index, panels, out, ahead, index, scaling)
            return signature, lambda _, builder, __, args: self._emit(builder, *args)

        @compiled
        def multiply(rows, first, count, depth, panels, out, ahead, ahead_step, scaling):
            emit_tile(rows, first, count, depth, panels, out, ahead, ahead_step, scaling)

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

    def _emit_block(
        self, builder, rows, indices, columns, depth, panels, out, ahead, ahead_step, scaling=None
    ):
        def at(pointer, index, scale=1):
            return builder.gep(pointer, [builder.mul(index, I64(scale))])

        step_bytes = LANES * BITS[self.storage] // 8
        offsets = [builder.mul(column, builder.mul(depth, I64(step_bytes))) for column in columns]
        panels, ahead = (builder.bitcast(p, I8.as_pointer()) for p in (panels, ahead))
        row_starts = [] if self.transposed else [builder.load(at(rows, r)) for r in indices]
        in_integers = self.storage == INT8
        zeros = (INT_LANES if in_integers else FLOAT_LANES)(None)
        product = emit_pair_products if in_integers else emit_fma
        sums = [[cgutils.alloca_once_value(builder, zeros) for _ in columns] for _ in indices]

        def accumulate(k, odd=False):
            # Four-bit codes share their bytes with those of the step before.
            stored = builder.sub(k, I64(1)) if odd and BITS[self.storage] == 4 else k
            addresses = [at(at(panels, offset), stored, step_bytes) for offset in offsets]
            weights = [emit_decode(builder, self.storage, address, odd) for address in addresses]
            if self.transposed:
                line = at(builder.load(at(rows, k)), indices[0])
                factors = [at(line, I64(r)) for r in range(len(indices))]
            else:
                word = builder.lshr(k, I64(1)) if in_integers else k
                factors = [at(start, word) for start in row_starts]
            for factor, row_sums in zip(factors, sums, strict=True):
                x = emit_splat(builder, builder.load(factor))
                for weight, total in zip(weights, row_sums, strict=True):
                    builder.store(product(builder, x, weight, builder.load(total)), total)

        # A turn of the loop takes one cache line of each panel, or half of one in four bits.
        steps = min(CACHE_LINE // step_bytes, INPUTS_MULTIPLE)

        def accumulate_turns(start, length):
            with cgutils.for_range(builder, builder.udiv(length, I64(steps))) as loop:
                k = builder.add(start, builder.mul(loop.index, I64(steps)))
                for offset in offsets:
                    emit_prefetch(builder, at(at(ahead, offset), builder.mul(k, ahead_step)))
                for step in range(0, steps, 2 if in_integers else 1):
                    accumulate(builder.add(k, I64(step)), odd=step % 2)
                loop_body = builder.block
            _forbid_unrolling(loop_body.terminator)

        # Each sum with its row, its panel and its place in `out`.
        def results():
            for r, row_sums in enumerate(sums):
                for p, (column, total) in enumerate(zip(columns, row_sums, strict=True)):
                    yield total, r, p, at(out, builder.add(column, I64(r * self.panels)), LANES)

        if scaling is None:
            accumulate_turns(I64(0), depth)
            if steps == 2:
                with builder.if_then(builder.trunc(depth, ir.IntType(1))):
                    accumulate(builder.sub(depth, I64(1)))
            for total, _, _, target in results():
                emit_store(builder, target, builder.load(total))
            return

        scales, scale_storage, group, shortfall = cgutils.unpack_tuple(builder, scaling, 4)
        groups = builder.udiv(builder.add(depth, builder.sub(group, I64(1))), group)
        is_wide = builder.icmp_signed("==", scale_storage, I64(FP32))
        scale_bytes = builder.select(is_wide, I64(4 * LANES), I64(2 * LANES))
        for *_, target in results():
            emit_store(builder, target, FLOAT_LANES(None))
        with cgutils.for_range(builder, groups) as loop:
            places = [builder.add(builder.mul(column, groups), loop.index) for column in columns]
            addresses = [at(scales, builder.mul(place, scale_bytes)) for place in places]
            for address in addresses:
                emit_prefetch(builder, address)
            start = builder.mul(loop.index, group)
            left = builder.sub(depth, start)
            is_short = builder.icmp_signed("<", left, group)
            accumulate_turns(start, builder.select(is_short, left, group))
            factors = _emit_scales(builder, addresses, scale_storage, shortfall)
            row_scale_place = builder.add(builder.lshr(depth, I64(1)), loop.index)
            for total, r, p, target in results():
                term = builder.load(total)
                if in_integers:
                    row_scale = emit_splat(
                        builder, builder.load(at(row_starts[r], row_scale_place))
                    )
                    term = builder.fmul(builder.sitofp(term, FLOAT_LANES), row_scale)
                earlier = emit_load(builder, target, FLOAT_LANES)
                emit_store(builder, target, emit_fma(builder, term, factors[p], earlier))
                builder.store(zeros, total)


def _emit_scales(builder, addresses, storage, shortfall):
    scales = [cgutils.alloca_once_value(builder, FLOAT_LANES(None)) for _ in addresses]
    for kind in PLAIN:
        with builder.if_then(builder.icmp_signed("==", storage, I64(kind))):
            for address, scale in zip(addresses, scales, strict=True):
                builder.store(emit_decode(builder, kind, address), scale)
    factor = emit_splat(builder, builder.fptrunc(shortfall, F32))
    return [builder.fmul(builder.load(scale), factor) for scale in scales]


def _forbid_unrolling(back_edge):
    """Unrolled further, a tile gains nothing and LLVM spills its sums."""
    module = back_edge.module
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    # A loop's metadata must start with a reference to itself.
    loop = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, option)
    back_edge.set_metadata("llvm.loop", loop)
