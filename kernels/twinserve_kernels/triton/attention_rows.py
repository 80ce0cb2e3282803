"""Split-KV attention, one query token at a time: for decode, and for prefill of a few tokens.

The key blocks of all live rows are laid end to end, and a fixed number of programs take equal
shares of them. So one long row is spread over the whole GPU, and many short ones are hardly cut,
with the same grid. What program p computes of row r is part p + r: a row's parts are adjacent,
and no two rows share one. A second kernel merges them.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.batch import PAGE_SIZE, Batch
from twinserve_kernels.parameters import Selection
from twinserve_kernels.triton.attention_append import BATCH_PARAMETERS, batch_arguments
from twinserve_kernels.triton.attention_softmax import (
    Queries,
    attend,
    load_vectors,
    padded,
    store_vectors,
)
from twinserve_kernels.triton.kv_cache import PAGE
from twinserve_kernels.triton.launcher import Gpu, Launcher

# The most keys and values in a block, at which an H100's processor holds two programs.
_BLOCK_BYTES = 36 << 10
_SCAN_ROWS = tl.constexpr(256)
# Up to this many rows have many parts each, and are merged in narrow slices by more programs.
_SLICED_ROWS = 8
_SLICE = tl.constexpr(32)
_MERGE_ELEMENTS = tl.constexpr(2048)


class _Tuning(NamedTuple):
    block_heads: int
    block_keys: int
    warps: int
    stages: int
    programs_per_processor: int


def _tune(gpu: Gpu, group: int, token_bytes: int, itemsize: int) -> _Tuning:
    block_keys = next((n for n in (128, 64, 32) if n * token_bytes <= _BLOCK_BYTES), 16)
    if gpu.is_amd:  # Keys pass through registers, which must leave room for other programs.
        return _Tuning(16, max(16, block_keys // 2), warps=4, stages=1, programs_per_processor=4)
    if itemsize == 4:
        return _Tuning(16, block_keys, warps=4, stages=1, programs_per_processor=2)
    # Five stages keep two blocks of page numbers in flight, and two blocks of keys behind them.
    if group > 16 and gpu.shared_memory >= 6 * _BLOCK_BYTES:
        return _Tuning(32, 2 * block_keys, warps=8, stages=5, programs_per_processor=1)
    return _Tuning(16, block_keys, warps=4, stages=5, programs_per_processor=2)


def attend_rows(
    launch: Launcher,
    queries: Queries,
    cache: Tensor,
    keys_are_values: bool,
    batch: Batch,
    selection: Selection | None = None,
) -> Tensor:
    """[T, heads, key_dim]. With `keys_are_values` the cache holds latents, then rope keys."""
    rows, heads, dim = queries.main.shape
    _, kv_heads, _, width = cache.shape
    group = heads // kv_heads
    channels = padded(dim) + (queries.rope_dim if keys_are_values else padded(dim))
    tuning = _tune(launch.gpu, group, channels * queries.main.itemsize, queries.main.itemsize)
    head_blocks = kv_heads * triton.cdiv(group, tuning.block_heads)
    most_blocks = rows * triton.cdiv(batch.page_table.shape[1] * PAGE_SIZE, tuning.block_keys)
    resident = launch.gpu.processors * tuning.programs_per_processor
    shares = max(1, min(resident // head_blocks, most_blocks))

    groups, size = None, 0
    if selection is not None:
        # A row attends to its selection as it would to a sequence of that length.
        groups, size, batch = (
            selection.groups,
            selection.size,
            replace(batch, positions=selection.last),
        )

    parts = queries.main.new_empty((shares + rows, heads, dim))
    log_sums = cache.new_empty((shares + rows, heads), dtype=torch.float32)
    part_ranges = cache.new_empty((rows, 2), dtype=torch.int32)
    launch(
        _attend_rows_kernel,
        (head_blocks, shares),
        *(*queries.arguments(), cache, parts, log_sums, part_ranges, groups),
        *batch_arguments(batch),
        **queries.constants(),
        KV_HEADS=kv_heads,
        WIDTH=width,
        KEYS_ARE_VALUES=keys_are_values,
        BLOCK_HEADS=tuning.block_heads,
        BLOCK_KEYS=tuning.block_keys,
        STAGES=tuning.stages,
        SELECTED_GROUPS=0 if groups is None else groups.shape[1],
        SELECTED_SIZE=size,
        num_warps=tuning.warps,
        num_stages=1,
    )
    output = queries.main.new_empty((rows, heads, dim))
    launch(
        _merge_parts_kernel,
        (rows, heads, triton.cdiv(dim, _SLICE.value) if rows <= _SLICED_ROWS else 1),
        *(parts, log_sums, part_ranges, queries.gate, queries.gate_stride, output, batch.live_rows),
        HEADS=heads,
        DIM=dim,
        num_warps=2,
        num_stages=1,
    )
    return output


@triton.jit(do_not_specialize=BATCH_PARAMETERS)
def _attend_rows_kernel(
    queries, query_stride, rope_queries, scale, cache, parts, log_sums, part_ranges, selected,
    positions, row_slots, live_rows, page_table, table_stride,
    HEADS: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr, KEY_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    STAGES: tl.constexpr, SELECTED_GROUPS: tl.constexpr, SELECTED_SIZE: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    member = tl.program_id(0) // KV_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    head, live = kv_head * GROUP + member, member < GROUP
    keys = cache + kv_head * PAGE * WIDTH

    program = tl.program_id(1)
    rows = tl.load(live_rows)
    _, blocks = _rows_before(2**31 - 1, positions, rows, BLOCK_KEYS)
    share = tl.cdiv(blocks, tl.num_programs(1))
    share_start = program * share
    share_end = tl.minimum(share_start + share, blocks)
    if share_start >= share_end:
        return

    row, row_start = _rows_before(share_start, positions, rows, BLOCK_KEYS)
    while row_start < share_end:
        position = tl.load(positions + row)
        pages = page_table + tl.load(row_slots + row).to(tl.int64) * table_stride
        row_end = row_start + position // BLOCK_KEYS + 1
        query = load_vectors(queries + row * query_stride + head * QUERY_HEAD_STRIDE, live, KEY_DIM)
        rope_query = query
        if ROPE_DIM > 0:
            starts = rope_queries + (row * HEADS + head) * ROPE_DIM
            rope_query = load_vectors(starts, live, ROPE_DIM)
        output, log_sum = attend(
            query, rope_query, tl.full([BLOCK_HEADS], position, tl.int32), scale,
            tl.zeros(query.shape, tl.float32), tl.full([BLOCK_HEADS], -float("inf"), tl.float32),
            keys, keys + KEY_DIM, pages,
            tl.maximum(share_start - row_start, 0) * BLOCK_KEYS, None,
            tl.minimum((share_end - row_start) * BLOCK_KEYS, position + 1),
            KEY_DIM, ROPE_DIM, KEY_DIM, KV_HEADS, WIDTH, WIDTH, KEYS_ARE_VALUES, BLOCK_KEYS, STAGES,
            None if selected is None else selected + row * SELECTED_GROUPS, SELECTED_SIZE,
        )  # fmt: skip
        part_head = (program + row) * HEADS + head
        store_vectors(parts + part_head * KEY_DIM, output, live, KEY_DIM)
        tl.store(log_sums + part_head, log_sum, live)
        if (row_start >= share_start) & (tl.program_id(0) == 0):
            tl.store(part_ranges + 2 * row, program + row)
            tl.store(part_ranges + 2 * row + 1, tl.cdiv(row_end, share) + row)
        row += 1
        row_start = row_end


@triton.jit
def _rows_before(block, positions, rows, BLOCK_KEYS: tl.constexpr):
    """How many rows end by `block` in the line of all key blocks, and where the last one ends."""
    count, last_end, scanned = 0, 0, 0
    for first in range(0, rows, _SCAN_ROWS):
        row = first + tl.arange(0, _SCAN_ROWS)
        position = tl.load(positions + row, row < rows, other=-1)
        blocks = (position + BLOCK_KEYS) // BLOCK_KEYS
        before = (scanned + tl.cumsum(blocks, 0) <= block) & (row < rows)
        count += tl.sum(before.to(tl.int32))
        last_end += tl.sum(tl.where(before, blocks, 0))
        scanned += tl.sum(blocks)
    return count, last_end


@triton.jit(do_not_specialize=["live_rows"])
def _merge_parts_kernel(
    parts, log_sums, part_ranges, gate, gate_stride, output, live_rows,
    HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(part_ranges + 2 * row), tl.load(part_ranges + 2 * row + 1)
    if row >= tl.load(live_rows):
        return
    factor = 1.0
    if gate is not None:
        factor = tl.sigmoid(tl.load(gate + row * gate_stride + head).to(tl.float32))
    parts += head * DIM
    log_sums += head
    output += (row * HEADS + head) * DIM
    # A branch rather than a constant, so that the number of rows never causes a compilation.
    if tl.num_programs(2) > 1:
        _merge(parts, log_sums, first, end, factor, output, HEADS, DIM, _SLICE)
    else:
        _merge(parts, log_sums, first, end, factor, output, HEADS, DIM, padded(DIM))


@triton.jit
def _merge(
    parts, log_sums, first, end, factor, output,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = _MERGE_ELEMENTS // CHANNELS
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    merged = tl.zeros([CHANNELS], tl.float32)
    peak, total = -float("inf"), 0.0
    for block in range(first, end, PARTS):
        part = block + tl.arange(0, PARTS)
        log_sum = tl.load(log_sums + part * HEADS, part < end, other=-float("inf"))
        inside = (part < end)[:, None] & (channel < DIM)[None, :]
        values = tl.load(parts + part[:, None] * HEADS * DIM + channel[None, :], inside, other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_sum))
        weights, shrink = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
        merged = merged * shrink + tl.sum(weights[:, None] * values.to(tl.float32), 0)
        total = total * shrink + tl.sum(weights)
        peak = new_peak
    tl.store(output + channel, merged * (factor / total), channel < DIM)
