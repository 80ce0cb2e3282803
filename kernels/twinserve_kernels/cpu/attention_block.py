"""The attention of up to 16 queries, one in each lane, to one block of cached tokens.

`panel` is [1 + key_dim, LANES]: each query's position, then its scaled channels. `scores` is
[BLOCK, LANES]. The result is a partial, [2 + value_dim, LANES]: the largest score, the sum of the
weights relative to it, and the sums of the weighted values.

The two products each come in two forms with the same sums in the same order. Tiles keep the
queries in the lanes. A few queries would leave most lanes empty, so they go in pairs, with tokens
or channels in the lanes. Either way, the next block is prefetched all along.
"""

import math
from typing import NamedTuple

from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.cpu.activations import LOWEST, exp
from twinserve_kernels.cpu.kernel import compiled, inlined
from twinserve_kernels.cpu.pointers import Floats, Pointers, clear, prefetch, stack_floats
from twinserve_kernels.cpu.simd import (
    LANES,
    fma,
    load,
    load_four_columns,
    maximum,
    splat,
    store,
    store_column,
    where,
)
from twinserve_kernels.cpu.tile import TILE_ROWS, Tile

BLOCK = 3 * PAGE_SIZE

_FEW_QUERIES = 4

_multiply_keys = Tile().build()
_multiply_values = Tile(transposed=True).build()


class TokenLayout(NamedTuple):
    """A cached token has `width` channels, of which the first `key_dim` are its key."""

    width: int
    key_dim: int
    value_start: int
    value_dim: int


class Block(NamedTuple):
    start: int  # the position of the first token
    length: int
    tokens: Pointers  # [BLOCK]
    upcoming: Pointers  # [BLOCK] the tokens that this thread is likely to need next


@inlined
def _prefetch_step(block: Block, layout: TokenLayout, step: int) -> None:
    """`width` steps cover the upcoming block, as six streams: memory serves one more slowly."""
    if step < layout.width:
        for page in range(0, BLOCK, PAGE_SIZE):
            prefetch(block.upcoming[page + step % 2 * PAGE_SIZE // 2] + step // 2 * LANES)


@inlined
def _score_tiles(block: Block, layout: TokenLayout, panel: Floats, scores: Floats) -> None:
    depth = layout.key_dim
    step = math.ceil(TILE_ROWS * layout.width * 2 / depth)
    for t in range(0, block.length, TILE_ROWS):
        height, out = min(TILE_ROWS, block.length - t), scores + t * LANES
        ahead = block.upcoming[t // 2]
        _multiply_keys(block.tokens, t, height, depth, panel + LANES, out, ahead, step)


@inlined
def _mix_tiles(block: Block, layout: TokenLayout, weights: Floats, sums: Floats) -> None:
    step = math.ceil(TILE_ROWS * layout.width * 2 / layout.value_dim)
    tokens_per_channel = BLOCK / 2 / layout.value_dim
    for c in range(0, layout.value_dim, TILE_ROWS):
        height, out = min(TILE_ROWS, layout.value_dim - c), sums + c * LANES
        token = BLOCK / 2 + c * tokens_per_channel
        ahead = block.upcoming[int(token)] + int((token - int(token)) * layout.width)
        channel = layout.value_start + c
        _multiply_values(block.tokens, channel, height, block.length, weights, out, ahead, step)


@inlined
def _score_pair(block: Block, layout: TokenLayout, panel: Floats, scores: Floats, step: int) -> int:
    """Also scores whatever follows the block's last token in its page, which nothing reads."""
    for t in range(0, block.length, PAGE_SIZE):
        first, second = splat(0.0), splat(0.0)
        for c in range(0, layout.key_dim, 4):
            keys = load_four_columns(block.tokens[t] + c, layout.width)
            for i in range(4):
                pair = panel + (1 + c + i) * LANES
                first, second = fma(pair[0], keys[i], first), fma(pair[1], keys[i], second)
            _prefetch_step(block, layout, step)
            step += 1
        store_column(scores + t * LANES, first)
        store_column(scores + t * LANES + 1, second)
    return step


@inlined
def _mix_pair(block: Block, layout: TokenLayout, weights: Floats, sums: Floats, step: int) -> int:
    for c in range(0, layout.value_dim, 2 * LANES):
        first_low = first_high = second_low = second_high = splat(0.0)
        for t in range(block.length):
            values, pair = block.tokens[t] + layout.value_start + c, weights + t * LANES
            low, high = load(values), load(values + LANES)
            first_low, first_high = fma(low, pair[0], first_low), fma(high, pair[0], first_high)
            second_low, second_high = fma(low, pair[1], second_low), fma(high, pair[1], second_high)
            _prefetch_step(block, layout, step)
            step += 1
        for offset, low, high in ((0, first_low, first_high), (1, second_low, second_high)):
            store_column(sums + c * LANES + offset, low)
            store_column(sums + (c + LANES) * LANES + offset, high)
    return step


@inlined
def _softmax(
    block: Block, layout: TokenLayout, positions: Floats, scores: Floats, partial: Floats, step: int
) -> None:
    """Turns scores into weights, and fills the first two vectors of `partial`."""
    # The first lane has the earliest position, so every query sees the tokens up to it.
    for t in range(max(0, int(positions[0]) + 1 - block.start), block.length):
        score = where(load(positions) < block.start + t, -math.inf, load(scores + t * LANES))
        store(scores + t * LANES, score)
    peak, total = splat(LOWEST), splat(0.0)
    for t in range(block.length):
        peak = maximum(load(scores + t * LANES), peak)
    for t in range(block.length):
        weight = exp(load(scores + t * LANES) - peak)
        store(scores + t * LANES, weight)
        total += weight
        _prefetch_step(block, layout, step + t)
    store(partial, peak)
    store(partial + LANES, total)


@compiled
def attend_block(
    block: Block, layout: TokenLayout, queries: int, panel: Floats, partial: Floats
) -> None:
    scores, sums = stack_floats(BLOCK * LANES), partial + 2 * LANES
    if queries > _FEW_QUERIES or layout.key_dim % 4 or layout.value_dim % (2 * LANES):
        _score_tiles(block, layout, panel, scores)
        _softmax(block, layout, panel, scores, partial, layout.width)
        _mix_tiles(block, layout, scores, sums)
        return
    # Stale bits in the unused lanes could be denormals, which are slow.
    clear(scores, BLOCK * LANES)
    clear(sums, layout.value_dim * LANES)
    step = 0
    for lane in range(0, queries, 2):
        step = _score_pair(block, layout, panel + lane, scores + lane, step)
    _softmax(block, layout, panel, scores, partial, step)
    step += block.length
    for lane in range(0, queries, 2):
        step = _mix_pair(block, layout, scores + lane, sums + lane, step)
    # A short block has too few steps of its own.
    for rest in range(step, layout.width):
        _prefetch_step(block, layout, rest)


@compiled
def merge(total: Floats, partial: Floats, value_dim: int) -> None:
    """Adds a partial to another. One whose tokens were all masked changes nothing."""
    peak = maximum(load(total), load(partial))
    total_scale, scale = exp(load(total) - peak), exp(load(partial) - peak)
    store(total, peak)
    for i in range(LANES, (2 + value_dim) * LANES, LANES):
        store(total + i, fma(load(partial + i), scale, load(total + i) * total_scale))
