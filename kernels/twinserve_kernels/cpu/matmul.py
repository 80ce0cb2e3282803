"""Rows times packed weights, a strip at a time."""

from twinserve_kernels.cpu.activations import silu
from twinserve_kernels.cpu.decoders import (
    BF16,
    FP4,
    FP8,
    FP16,
    FP32,
    INT4,
    INT8,
    build_expander,
    shortfall,
)
from twinserve_kernels.cpu.kernel import Kernel, compiled
from twinserve_kernels.cpu.norms import add_scaled
from twinserve_kernels.cpu.packing import STRIP_PANELS, STRIP_WIDTH, Matrices
from twinserve_kernels.cpu.pointers import (
    Ints,
    Rows,
    is_null,
    no_ints,
    stack_floats,
    stack_pointers,
)
from twinserve_kernels.cpu.simd import LANES, load, maximum, minimum, store_part
from twinserve_kernels.cpu.tile import TILE_ROWS, Tile

BLOCK_ROWS = 16 * TILE_ROWS
"""The most rows in a task of `linear`."""

_PREFETCH_BYTES = 1024
# So many tiles share one decoding of a strip's codes, if that takes at most 2 MB of the stack.
_TILES_TO_EXPAND, _DEEPEST_TO_EXPAND = 2, 8192

_multiply_bf16 = Tile(STRIP_PANELS, BF16).build()
_multiply_fp16 = Tile(STRIP_PANELS, FP16).build()
_multiply_fp32 = Tile(STRIP_PANELS).build()
_multiply_int8 = Tile(STRIP_PANELS, INT8, scaled=True).build()
_multiply_fp8 = Tile(STRIP_PANELS, FP8, scaled=True).build()
_multiply_int4 = Tile(STRIP_PANELS, INT4, scaled=True).build()
_multiply_fp4 = Tile(STRIP_PANELS, FP4, scaled=True).build()
_multiply_expanded = Tile(STRIP_PANELS, scaled=True).build()
_expand_fp8, _expand_int4, _expand_fp4 = map(build_expander, (FP8, INT4, FP4))


@compiled
def multiply_strip(
    x: Rows,
    sources: Ints,
    first: int,
    end: int,
    weights: Matrices,
    strip: int,
    next_strip: int,
    limit: float,
    out: Rows,
) -> None:
    """Sets one strip's columns in rows `first` to `end` of `out`, through SwiGLU if gated.

    For INT8 weights `x` holds `integer_rows`. Row r is computed from `x[sources[r]]`, or from
    `x[r]` without `sources`. Strips are numbered through all the matrices, and `next_strip` is the
    one that this thread is likely to need next.
    """
    rows, sums = stack_pointers(TILE_ROWS), stack_floats(TILE_ROWS * STRIP_WIDTH)
    panels = weights.data + strip * weights.strip_bytes
    depth, storage = weights.inputs, weights.storage
    scaling = (
        weights.scales + strip * weights.scale_strip_bytes,
        weights.scale_storage,
        weights.group,
        shortfall(storage),
    )
    strip_outputs = STRIP_WIDTH // 2 if weights.gated else STRIP_WIDTH
    first_output = strip % weights.strips * strip_outputs
    end_output = min(first_output + strip_outputs, weights.outputs)

    # A single tile is bound by memory, and prefetches just ahead of itself. Several are bound by
    # arithmetic, and each prefetches a share of the next strip.
    tiles = (end - first + TILE_ROWS - 1) // TILE_ROWS
    ahead_step = (weights.step_bytes + tiles - 1) // tiles
    ahead = weights.data + next_strip * weights.strip_bytes
    if tiles == 1:
        ahead = panels + _PREFETCH_BYTES

    expands = (
        storage in (FP8, INT4, FP4) and tiles >= _TILES_TO_EXPAND and depth <= _DEEPEST_TO_EXPAND
    )
    expanded = stack_floats(depth * STRIP_WIDTH * expands)
    if expands and storage == FP8:
        _expand_fp8(panels, depth * STRIP_PANELS, expanded)
    elif expands and storage == INT4:
        _expand_int4(panels, depth * STRIP_PANELS, expanded)
    elif expands:
        _expand_fp4(panels, depth * STRIP_PANELS, expanded)

    for start in range(first, end, TILE_ROWS):
        count = min(TILE_ROWS, end - start)
        for r in range(count):
            rows[r] = x[start + r if is_null(sources) else sources[start + r]]
        if expands:  # No prefetching: the next strip's codes will be read in one stream.
            _multiply_expanded(rows, 0, count, depth, expanded, sums, expanded, 0, scaling)
        elif storage == BF16:
            _multiply_bf16(rows, 0, count, depth, panels, sums, ahead, ahead_step)
        elif storage == FP16:
            _multiply_fp16(rows, 0, count, depth, panels, sums, ahead, ahead_step)
        elif storage == FP32:
            _multiply_fp32(rows, 0, count, depth, panels, sums, ahead, ahead_step)
        elif storage == INT8:
            _multiply_int8(rows, 0, count, depth, panels, sums, ahead, ahead_step, scaling)
        elif storage == FP8:
            _multiply_fp8(rows, 0, count, depth, panels, sums, ahead, ahead_step, scaling)
        elif storage == INT4:
            _multiply_int4(rows, 0, count, depth, panels, sums, ahead, ahead_step, scaling)
        elif storage == FP4:
            _multiply_fp4(rows, 0, count, depth, panels, sums, ahead, ahead_step, scaling)
        ahead = ahead + ahead_step * depth

        for r in range(count):
            source = sums + r * STRIP_WIDTH
            if not is_null(weights.bias):
                add_scaled(source, weights.bias + strip * STRIP_WIDTH, 1.0, STRIP_WIDTH)
            for column in range(first_output, end_output, LANES):
                result = load(source)
                source = source + LANES
                if weights.gated:
                    up = minimum(limit, maximum(-limit, load(source)))
                    result = minimum(limit, silu(result)) * up
                    source = source + LANES
                store_part(out[start + r], column, end_output, result)


@Kernel
def linear(
    task: int,
    x: Rows,
    rows: int,
    live_rows: Ints,
    weights: Matrices,
    heads: int,
    x_head_stride: int,
    limit: float,
    out: Rows,
    out_head_stride: int,
) -> None:
    """Multiplies each head of `x` by its own matrix. A task is a block of rows by a strip."""
    block, strip = divmod(task, heads * weights.strips)
    head = strip // weights.strips
    first = block * BLOCK_ROWS
    end = min(first + BLOCK_ROWS, rows, live_rows[0])
    if first < end:
        x, out = x + head * x_head_stride, out + head * out_head_stride
        multiply_strip(x, no_ints(), first, end, weights, strip, strip + 1, limit, out)
