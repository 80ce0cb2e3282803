"""Causal attention over the paged cache, for GQA and absorbed MLA alike.

The lanes of a vector are 16 queries that share a cached head: several heads of one row, or of
adjacent rows of one sequence. Both products then read the cache as it lies, and the softmax never
crosses lanes.

The context is cut into blocks at fixed positions, which are dealt out to a fixed number of strands.
Blocks are merged in order into their strand, and strands in order into the result. Masked tokens
add exact zeros, so a query's result is the same whichever queries share its vector, and whether
one thread computes all its strands or each has its own.

A partial result is `[2 + value_dim, LANES]`: the largest score, the sum of the weights relative to
it, and the sums of the weighted values.
"""

import math
from typing import NamedTuple

from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.cpu.activations import LOWEST, exp, sigmoid
from twinserve_kernels.cpu.kernel import Kernel, compiled, inlined
from twinserve_kernels.cpu.kv_cache import PagedCache, cached_token
from twinserve_kernels.cpu.pointers import (
    Floats,
    Ints,
    Pointers,
    Rows,
    is_null,
    stack_floats,
    stack_pointers,
)
from twinserve_kernels.cpu.simd import (
    LANES,
    fma,
    load,
    load_part,
    maximum,
    splat,
    store,
    store_part,
    where,
)
from twinserve_kernels.cpu.tile import TILE_ROWS, Tile

STRANDS = 8
_BLOCK = 3 * PAGE_SIZE
_STRETCH = 4 * _BLOCK  # tokens that go to one strand before the next strand's turn

_multiply_keys = Tile().build()
_multiply_values = Tile(transposed=True).build()


class Attention(NamedTuple):
    """A unit of work is `unit_rows` rows, with a task for each vector of each cached head."""

    queries: Rows  # [T, heads, key_dim]
    rows: int
    live_rows: Ints
    unit_rows: int
    group: int  # query heads per cached head
    key_dim: int
    value_start: int  # among a cached token's channels
    value_dim: int
    scale: float


class _Queries(NamedTuple):
    """A vector's contents: lane `r * heads + h` is head `first_head + h` of `first_row + r`."""

    first_row: int
    rows: int
    first_head: int
    heads: int
    cached_head: int


@inlined
def _task_queries(task: int, attention: Attention, cache: PagedCache) -> _Queries:
    vectors = (attention.group + LANES - 1) // LANES
    unit, rest = divmod(task, cache.heads * vectors)
    cached_head, vector = divmod(rest, vectors)
    first_row = unit * attention.unit_rows
    rows = min(attention.unit_rows, min(attention.rows, attention.live_rows[0]) - first_row)
    heads = min(LANES, attention.group - vector * LANES)
    first_head = cached_head * attention.group + vector * LANES
    return _Queries(first_row, rows, first_head, heads, cached_head)


@compiled
def _gather(queries: _Queries, attention: Attention, cache: PagedCache, panel: Floats) -> None:
    """Fills `[1 + key_dim, LANES]` with each lane's position, then its scaled query."""
    for channel in range(1 + attention.key_dim):
        store(panel + channel * LANES, splat(0.0))
    for r in range(queries.rows):
        row = queries.first_row + r
        for h in range(queries.heads):
            lane = panel + r * queries.heads + h
            query = attention.queries[row] + (queries.first_head + h) * attention.key_dim
            lane[0] = cache.positions[row]
            for channel in range(attention.key_dim):
                lane[(1 + channel) * LANES] = query[channel] * attention.scale


@inlined
def _clear(partial: Floats, value_dim: int) -> None:
    store(partial, splat(LOWEST))
    for i in range(1, 2 + value_dim):
        store(partial + i * LANES, splat(0.0))


@compiled
def _merge(total: Floats, part: Floats, value_dim: int) -> None:
    peak = maximum(load(total), load(part))
    total_scale, part_scale = exp(load(total) - peak), exp(load(part) - peak)
    store(total, peak)
    for i in range(LANES, (2 + value_dim) * LANES, LANES):
        store(total + i, fma(load(part + i), part_scale, load(total + i) * total_scale))


@inlined
def _softmax(scores: Floats, start: int, count: int, positions: Floats, partial: Floats) -> None:
    """Turns a block's scores into weights, and fills the first two vectors of `partial`."""
    peak, total = splat(LOWEST), splat(0.0)
    for t in range(count):
        score = where(load(positions) < start + t, -math.inf, load(scores + t * LANES))
        store(scores + t * LANES, score)
        peak = maximum(score, peak)
    for t in range(count):
        weight = exp(load(scores + t * LANES) - peak)
        store(scores + t * LANES, weight)
        total += weight
    store(partial, peak)
    store(partial + LANES, total)


@inlined
def _list_block(queries: _Queries, cache: PagedCache, start: int, end: int, out: Pointers) -> None:
    for page_start in range(0, min(_BLOCK, end - start), PAGE_SIZE):
        page = cached_token(cache, queries.first_row, queries.cached_head, start + page_start)
        for t in range(PAGE_SIZE):
            out[page_start + t] = page + t * cache.width


@compiled
def _attend_strand(
    strand: int,
    queries: _Queries,
    panel: Floats,
    attention: Attention,
    cache: PagedCache,
    total: Floats,
) -> None:
    key_dim, value_dim = attention.key_dim, attention.value_dim
    tokens, scores = stack_pointers(_BLOCK), stack_floats(_BLOCK * LANES)
    block = stack_floats((2 + value_dim) * LANES)
    end = cache.positions[queries.first_row + queries.rows - 1] + 1
    _clear(total, value_dim)
    for stretch in range(strand * _STRETCH, end, STRANDS * _STRETCH):
        for start in range(stretch, min(stretch + _STRETCH, end), _BLOCK):
            count = min(_BLOCK, end - start)
            _list_block(queries, cache, start, end, tokens)
            for t in range(0, count, TILE_ROWS):
                height, out = min(TILE_ROWS, count - t), scores + t * LANES
                _multiply_keys(tokens, t, height, key_dim, panel + LANES, out, panel, 0)
            _softmax(scores, start, count, panel, block)
            for c in range(0, value_dim, TILE_ROWS):
                height, out = min(TILE_ROWS, value_dim - c), block + (2 + c) * LANES
                channel = attention.value_start + c
                _multiply_values(tokens, channel, height, count, scores, out, panel, 0)
            _merge(total, block, value_dim)


@Kernel
def attend_strands(task: int, attention: Attention, cache: PagedCache, partials: Rows) -> None:
    """For decode. Task `t * STRANDS + s` computes strand s of task t of `attend`."""
    queries = _task_queries(task // STRANDS, attention, cache)
    if task % STRANDS * _STRETCH <= cache.positions[queries.first_row]:
        panel = stack_floats((1 + attention.key_dim) * LANES)
        _gather(queries, attention, cache, panel)
        _attend_strand(task % STRANDS, queries, panel, attention, cache, partials[task])


@Kernel
def attend(task: int, attention: Attention, cache: PagedCache, partials: Rows, out: Rows) -> None:
    """`partials` is the output of `attend_strands`, or None to compute the strands here."""
    value_dim = attention.value_dim
    panel = stack_floats((1 + attention.key_dim) * LANES)
    total, part = stack_floats((2 + value_dim) * LANES), stack_floats((2 + value_dim) * LANES)
    unit = _task_queries(task, attention, cache)
    first, unit_end = unit.first_row, unit.first_row + unit.rows
    while first < unit_end:
        end = first + 1
        while end < unit_end and cache.row_slots[end] == cache.row_slots[first]:
            end += 1
        queries = _Queries(first, end - first, unit.first_head, unit.heads, unit.cached_head)
        if is_null(partials[0]):
            _gather(queries, attention, cache, panel)
        _clear(total, value_dim)
        for strand in range(min(STRANDS, cache.positions[end - 1] // _STRETCH + 1)):
            if is_null(partials[0]):
                _attend_strand(strand, queries, panel, attention, cache, part)
                _merge(total, part, value_dim)
            else:
                _merge(total, partials[task * STRANDS + strand], value_dim)

        values = total + 2 * LANES
        for c in range(value_dim):
            store(values + c * LANES, load(values + c * LANES) / load(total + LANES))
        for r in range(queries.rows):
            for h in range(queries.heads):
                target = out[first + r] + (queries.first_head + h) * value_dim
                for c in range(value_dim):
                    target[c] = values[c * LANES + r * queries.heads + h]
        first = end


@Kernel
def gate_heads(row: int, x: Rows, gate: Rows, heads: int, width: int) -> None:
    for head in range(heads):
        values, factor = x[row] + head * width, sigmoid(splat(gate[row][head]))
        for i in range(0, width, LANES):
            store_part(values, i, width, load_part(values, i, width) * factor)
