"""Causal attention over the paged cache, for GQA and absorbed MLA alike.

The lanes of a vector are 16 queries that share a cached head: several heads of one row, or of
adjacent rows of one sequence. The softmax then never crosses lanes.

The context is cut into blocks at fixed positions, which are dealt out to a fixed number of strands.
Blocks are merged in order into their strand, and strands in order into the result. Masked tokens
add exact zeros, so a query's result is the same whichever queries share its vector, and whether
one thread computes all its strands or each has its own.
"""

from typing import NamedTuple

from numba import int64

from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.cpu.activations import sigmoid
from twinserve_kernels.cpu.attention_block import BLOCK, Block, TokenLayout, attend_block, merge
from twinserve_kernels.cpu.fp8 import widen
from twinserve_kernels.cpu.indexer import Selected
from twinserve_kernels.cpu.kernel import Kernel, compiled, inlined
from twinserve_kernels.cpu.kv_cache import PagedCache, cached_token
from twinserve_kernels.cpu.pointers import (
    Floats,
    Ints,
    Pointers,
    Rows,
    clear,
    copy,
    is_null,
    stack_floats,
    stack_pointers,
)
from twinserve_kernels.cpu.shared_prefixes import SharedPrefixes
from twinserve_kernels.cpu.simd import LANES, load, load_part, splat, store, store_part

STRANDS = 8
_STRETCH = 4 * BLOCK  # tokens that go to one strand before the next strand's turn
_ROUND = STRANDS * _STRETCH


class Attention(NamedTuple):
    """A unit of work is `unit_rows` rows, with a task for each vector of each cached head."""

    queries: Rows  # [T, heads, key_dim]
    rows: int
    live_rows: Ints
    unit_rows: int
    group: int  # query heads per cached head
    layout: TokenLayout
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
    """Lays the queries out as `attend_block` takes them."""
    key_dim = attention.layout.key_dim
    clear(panel, (1 + key_dim) * LANES)
    for r in range(queries.rows):
        row = queries.first_row + r
        for h in range(queries.heads):
            lane = panel + r * queries.heads + h
            query = attention.queries[row] + (queries.first_head + h) * key_dim
            lane[0] = cache.positions[row]
            for channel in range(key_dim):
                lane[(1 + channel) * LANES] = query[channel] * attention.scale


@inlined
def _scatter(queries: _Queries, total: Floats, value_dim: int, out: Rows) -> None:
    """Finishes the partial of all tokens, and writes each lane to its row and head."""
    values = total + 2 * LANES
    inverse = 1.0 / load(total + LANES)
    for c in range(value_dim):
        store(values + c * LANES, load(values + c * LANES) * inverse)
    for r in range(queries.rows):
        for h in range(queries.heads):
            target = out[queries.first_row + r] + (queries.first_head + h) * value_dim
            for c in range(value_dim):
                target[c] = values[c * LANES + r * queries.heads + h]


@inlined
def _list_block(
    cache: PagedCache, row: int, head: int, start: int, end: int, out: Pointers
) -> None:
    """Points at each token of a block. Past the sequence's last page, it repeats that page."""
    for page_start in range(0, BLOCK, PAGE_SIZE):
        position = min(start + page_start, end - 1) // PAGE_SIZE * PAGE_SIZE
        page = cached_token(cache, row, head, position)
        for t in range(PAGE_SIZE):
            out[page_start + t] = page + t * cache.width


@inlined
def _next_block(strand: int, position: int) -> int:
    """Where the strand's first block from `position` on starts. `position` starts a block."""
    stretch = position // _ROUND * _ROUND + strand * _STRETCH
    return max(stretch, position) if position < stretch + _STRETCH else stretch + _ROUND


@compiled
def _attend_strand(
    strand: int,
    queries: _Queries,
    panel: Floats,
    attention: Attention,
    cache: PagedCache,
    first: int,
    end: int,
    total: Floats,
) -> None:
    """Takes the strand's tokens from `first` to `end` into `total`, the partial of those before."""
    tokens, upcoming = stack_pointers(BLOCK), stack_pointers(BLOCK)
    layout, row, head = attention.layout, queries.first_row, queries.cached_head
    partial = stack_floats((2 + layout.value_dim) * LANES)
    widened = stack_floats(BLOCK * layout.width * cache.is_fp8)
    start = _next_block(strand, first)
    _list_block(cache, row, head, start, end, tokens)
    while start < end:
        following = _next_block(strand, start + BLOCK)
        # After this strand, a thread most likely takes the next one, then the next head or row.
        if following < end:
            _list_block(cache, row, head, following, end, upcoming)
        elif strand + 1 < STRANDS and _next_block(strand + 1, first) < end:
            _list_block(cache, row, head, _next_block(strand + 1, first), end, upcoming)
        elif head + 1 < cache.heads:
            _list_block(cache, row, head + 1, first, end, upcoming)
        else:
            later = min(row + queries.rows, attention.rows - 1, attention.live_rows[0] - 1)
            _list_block(cache, later, 0, first, cache.positions[later] + 1, upcoming)
        block = Block(start, min(BLOCK, end - start), tokens, upcoming)
        if cache.is_fp8:
            for t in range(BLOCK):
                if t < block.length:
                    widen(widened + t * layout.width, tokens[t], layout.width)
                tokens[t] = widened + t * layout.width
        is_first = start == strand * _STRETCH
        lanes = queries.rows * queries.heads
        attend_block(block, layout, lanes, panel, total if is_first else partial)
        if not is_first:
            merge(total, partial, layout.value_dim)
        start, tokens, upcoming = following, upcoming, tokens


@Kernel
def attend_shared(
    task: int, attention: Attention, cache: PagedCache, shared: SharedPrefixes
) -> None:
    """A task is one strand of one cached head, for all the rows of a run."""
    unit, strand = divmod(task, STRANDS)
    run, head = divmod(unit, cache.heads)
    group, end = attention.group, int64(shared.tokens[run])
    if strand * _STRETCH < end:
        first_row, rows = int64(shared.first_rows[run]), int64(shared.row_counts[run])
        queries = _Queries(first_row, rows, head * group, group, head)
        panel = stack_floats((1 + attention.layout.key_dim) * LANES)
        _gather(queries, attention, cache, panel)
        _attend_strand(strand, queries, panel, attention, cache, 0, end, shared.partials[task])


@compiled
def _complete_strand(
    strand: int,
    queries: _Queries,
    panel: Floats,
    attention: Attention,
    cache: PagedCache,
    shared: SharedPrefixes,
    total: Floats,
) -> None:
    """Sets the partial `total`, going on from `attend_shared`. The strand is not empty."""
    row = queries.first_row
    run = -1 if is_null(shared.runs) else int64(shared.runs[row])
    first = 0 if run < 0 else int64(shared.tokens[run])
    if strand * _STRETCH < first:
        partial = shared.partials[(run * cache.heads + queries.cached_head) * STRANDS + strand]
        own_lanes = partial + (row - shared.first_rows[run]) * queries.heads
        for i in range(0, (2 + attention.layout.value_dim) * LANES, LANES):
            store(total + i, load_part(own_lanes + i, 0, queries.heads))
    end = cache.positions[row + queries.rows - 1] + 1
    _attend_strand(strand, queries, panel, attention, cache, first, end, total)


@Kernel
def attend_strands(
    task: int, attention: Attention, cache: PagedCache, shared: SharedPrefixes, partials: Rows
) -> None:
    """For decode. Task `t * STRANDS + s` computes strand s of task t of `attend`."""
    queries = _task_queries(task // STRANDS, attention, cache)
    if task % STRANDS * _STRETCH <= cache.positions[queries.first_row]:
        panel = stack_floats((1 + attention.layout.key_dim) * LANES)
        _gather(queries, attention, cache, panel)
        _complete_strand(task % STRANDS, queries, panel, attention, cache, shared, partials[task])


@Kernel
def attend(
    task: int,
    attention: Attention,
    cache: PagedCache,
    shared: SharedPrefixes,
    partials: Rows,
    out: Rows,
) -> None:
    """`partials` is the output of `attend_strands`, or None to compute the strands here."""
    value_dim = attention.layout.value_dim
    panel = stack_floats((1 + attention.layout.key_dim) * LANES)
    total, scratch = stack_floats((2 + value_dim) * LANES), stack_floats((2 + value_dim) * LANES)
    unit = _task_queries(task, attention, cache)
    first, unit_end = unit.first_row, unit.first_row + unit.rows
    while first < unit_end:
        end = first + 1
        while end < unit_end and cache.row_slots[end] == cache.row_slots[first]:
            end += 1
        queries = _Queries(first, end - first, unit.first_head, unit.heads, unit.cached_head)
        if is_null(partials[0]):
            _gather(queries, attention, cache, panel)
        for strand in range(min(STRANDS, cache.positions[end - 1] // _STRETCH + 1)):
            if is_null(partials[0]):
                partial = scratch
                _complete_strand(strand, queries, panel, attention, cache, shared, partial)
            else:
                partial = partials[task * STRANDS + strand]
            if strand == 0:
                copy(total, partial, (2 + value_dim) * LANES)
            else:
                merge(total, partial, value_dim)
        _scatter(queries, total, value_dim, out)
        first = end


@Kernel
def attend_selected(
    task: int, attention: Attention, cache: PagedCache, selected: Selected, stride: int, out: Rows
) -> None:
    """A unit is one row, whose selected tokens are cut into blocks in the order of selection."""
    layout, queries = attention.layout, _task_queries(task, attention, cache)
    row, size, partial_size = queries.first_row, selected.size, (2 + layout.value_dim) * LANES
    panel, tokens = stack_floats((1 + layout.key_dim) * LANES), stack_pointers(BLOCK)
    total, partial = stack_floats(partial_size), stack_floats(partial_size)
    widened = stack_floats(BLOCK * layout.key_dim * cache.is_fp8)
    _gather(queries, attention, cache, panel)
    groups, end = selected.groups + row * stride, selected.last[row] + 1
    for start in range(0, end, BLOCK):
        for t in range(BLOCK):
            group, place = divmod(min(start + t, end - 1), size)
            tokens[t] = cached_token(cache, row, 0, groups[group] * size + place)
            if cache.is_fp8:
                widen(widened + t * layout.key_dim, tokens[t], layout.key_dim)
                tokens[t] = widened + t * layout.key_dim
        # No token's place in the selection is past the row's position, so none is masked. A full
        # vector of queries takes the form of product that needs no two tokens to be adjacent.
        block = Block(start, min(BLOCK, end - start), tokens, tokens)
        attend_block(block, layout, LANES, panel, partial if start else total)
        if start:
            merge(total, partial, layout.value_dim)
    _scatter(queries, total, layout.value_dim, out)


@Kernel
def gate_heads(row: int, x: Rows, gate: Rows, heads: int, width: int) -> None:
    for head in range(heads):
        values, factor = x[row] + head * width, sigmoid(splat(gate[row][head]))
        for i in range(0, width, LANES):
            store_part(values, i, width, load_part(values, i, width) * factor)
