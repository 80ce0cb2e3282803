"""Causal attention for tiles of adjacent query tokens: the prefill of all but the shortest chunks.

GQA reads its keys and values from the cache. MLA first expands latents into keys and values for
every head, a window at a time, and a tile whose context spans windows carries its result in fp32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.batch import PAGE_SIZE, Batch
from twinserve_kernels.triton.attention_append import BATCH_PARAMETERS, batch_arguments
from twinserve_kernels.triton.attention_plan import TileTable
from twinserve_kernels.triton.attention_softmax import (
    Queries,
    attend,
    load_vectors,
    padded,
    store_vectors,
)
from twinserve_kernels.triton.kv_cache import PAGE, widen
from twinserve_kernels.triton.launcher import Gpu, Launcher


def attend_cached(
    launch: Launcher, queries: Queries, cache: Tensor, batch: Batch, table: TileTable
) -> Tensor:
    """[T, heads, head_dim], from a cache of keys and values."""
    _, kv_heads, _, width = cache.shape
    output = queries.main.new_empty(queries.main.shape)
    constants = _constants(launch.gpu, queries, output, kv_heads, paged=True)
    launch(
        _attend_tiles_kernel,
        (_programs_per_tile(constants, table), len(table.tiles)),
        *(*queries.arguments(), queries.gate, queries.gate_stride, cache, None, output, None, None),
        *(table.tiles, len(table.tiles), 0, 0, *batch_arguments(batch)),
        **constants,
        KEY_STRIDE=width,
        KEY_HEAD_STRIDE=PAGE_SIZE * width,
        ROPE_STRIDE=0,
    )
    return output


def attend_expanded(
    launch: Launcher, queries: Queries, up: Tensor, cache: Tensor, batch: Batch, table: TileTable
) -> Tensor:
    """[T, heads, value_dim], from a cache of latents and `up` [heads, key + value, latent]."""
    rows, _, key_dim = queries.main.shape
    heads, head_width, latent_dim = up.shape
    width = cache.shape[-1]
    output = queries.main.new_empty((rows, heads, head_width - key_dim))
    # Scratch is as large for a short context as for any, so a warm-up sees the peak of memory.
    latents = output.new_empty((table.window_pages * PAGE_SIZE, width))
    expanded = output.new_empty((len(latents), heads * head_width))
    carried = torch.empty_like(output, dtype=torch.float32)
    log_sums = carried.new_empty((rows, heads))
    rope_keys = latents[:, latent_dim:] if queries.rope_dim else None
    constants = _constants(launch.gpu, queries, output, heads, paged=False)
    for window in table.windows:
        launch(
            _gather_pages_kernel,
            (len(window.pages),),
            *(cache, latents, table.pages, window.pages.start, *batch_arguments(batch)),
            WIDTH=width,
            num_warps=8,
        )
        tokens = len(window.pages) * PAGE_SIZE
        torch.mm(latents[:tokens, :latent_dim], up.flatten(0, 1).T, out=expanded[:tokens])
        launch(
            _attend_tiles_kernel,
            (_programs_per_tile(constants, table), len(window.tiles)),
            *(*queries.arguments(), queries.gate, queries.gate_stride, expanded, rope_keys),
            *(output, carried, log_sums, table.tiles, window.tiles.stop, window.pages.start),
            *(tokens, *batch_arguments(batch)),
            **constants,
            KEY_STRIDE=heads * head_width,
            KEY_HEAD_STRIDE=head_width,
            ROPE_STRIDE=width,
        )
    return output


def _constants(
    gpu: Gpu, queries: Queries, output: Tensor, kv_heads: int, paged: bool
) -> dict[str, Any]:
    value_dim = output.shape[2]
    query_bytes = (padded(queries.main.shape[2]) + queries.rope_dim) * output.itemsize
    token_bytes = query_bytes + padded(value_dim) * output.itemsize
    if output.itemsize == 4:  # True fp32 products hold their operands in registers.
        block_queries, block_keys, buffers = (64, 64, 1) if token_bytes < 512 else (16, 16, 1)
    elif gpu.is_amd:
        block_queries, block_keys, buffers = 128, 32, 2
    else:
        block_queries, block_keys, buffers = 128, 64, 3
    # A carried result passes through shared memory whole.
    while block_queries * padded(value_dim) * 4 > gpu.shared_memory:
        block_queries //= 2
    # NVIDIA's products read the queries from shared memory, and AMD's from registers.
    room = gpu.shared_memory - (0 if gpu.is_amd else block_queries * query_bytes)
    while block_keys > 16 and buffers * block_keys * token_bytes >= room:
        block_keys //= 2
    return queries.constants() | {
        "VALUE_DIM": value_dim,
        "KV_HEADS": kv_heads,
        "PAGED": paged,
        "BLOCK_QUERIES": block_queries,
        "BLOCK_KEYS": block_keys,
        # Triton divides the stages of prefetch between page numbers and the keys behind them.
        "STAGES": 2 * buffers - 1 if paged else buffers,
        "num_warps": 8,
    }


def _programs_per_tile(constants: dict[str, Any], table: TileTable) -> int:
    kv_heads = constants["KV_HEADS"]
    group = constants["HEADS"] // kv_heads
    return kv_heads * triton.cdiv(table.longest_tile * group, constants["BLOCK_QUERIES"])


@triton.jit(do_not_specialize=["context_pages", "first_page", *BATCH_PARAMETERS])
def _gather_pages_kernel(
    cache, latents, context_pages, first_page,
    positions, row_slots, live_rows, page_table, table_stride,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """Whole pages: what lies past a sequence's end is expanded too, and never attended to."""
    entry = context_pages + 2 * (first_page + tl.program_id(0))
    slot = tl.load(row_slots + tl.load(entry)).to(tl.int64)
    page = tl.load(page_table + slot * table_stride + tl.load(entry + 1)).to(tl.int64)
    SIZE: tl.constexpr = PAGE * WIDTH
    element = tl.arange(0, padded(SIZE))
    values = widen(tl.load(cache + page * SIZE + element, element < SIZE))
    tl.store(latents + tl.program_id(0) * SIZE + element, values, element < SIZE)


@triton.jit(
    do_not_specialize=["tiles", "tiles_end", "window_page", "window_tokens", *BATCH_PARAMETERS]
)
def _attend_tiles_kernel(
    queries, query_stride, rope_queries, scale, gate, gate_stride, keys, rope_keys,
    outputs, carried, log_sums, tiles, tiles_end, window_page, window_tokens,
    positions, row_slots, live_rows, page_table, table_stride,
    HEADS: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr, KEY_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KV_HEADS: tl.constexpr, PAGED: tl.constexpr,
    KEY_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr, ROPE_STRIDE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program takes a block of a tile's (token, head) pairs that share one KV head."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    # Later tiles see more keys. They start first, so that short ones fill the last wave.
    tile = tiles + 3 * (tiles_end - 1 - tl.program_id(1))
    first_row, count = tl.load(tile), tl.load(tile + 1)
    kv_head = tl.program_id(0) % KV_HEADS
    first_pair = tl.program_id(0) // KV_HEADS * BLOCK_QUERIES

    # Keys are numbered from the start of the sequence if PAGED, and else of the window.
    origin = 0 if PAGED else (tl.load(tile + 2) - window_page) * PAGE
    tile_position = origin + tl.load(positions + first_row)
    context_end = tile_position + tl.minimum(tl.cdiv(first_pair + BLOCK_QUERIES, GROUP), count)
    first = tl.maximum(origin, 0)
    end = context_end if PAGED else tl.minimum(context_end, window_tokens)
    if (first_pair >= count * GROUP) | (first >= end):
        return
    seen_by_all = tl.minimum(tile_position + first_pair // GROUP + 1, end)
    unmasked_end = first + tl.maximum(seen_by_all - first, 0) // BLOCK_KEYS * BLOCK_KEYS

    pair = first_pair + tl.arange(0, BLOCK_QUERIES)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    live = token < count
    row = (first_row + token).to(tl.int64)
    row_head = row * HEADS + head
    query = load_vectors(queries + row * query_stride + head * QUERY_HEAD_STRIDE, live, KEY_DIM)
    rope_query = query
    if ROPE_DIM > 0:
        rope_query = load_vectors(rope_queries + row_head * ROPE_DIM, live, ROPE_DIM)
    output = tl.zeros([BLOCK_QUERIES, padded(VALUE_DIM)], tl.float32)
    log_sum = tl.full([BLOCK_QUERIES], -float("inf"), tl.float32)
    if not PAGED and origin < 0:  # An earlier window held the first keys.
        output = load_vectors(carried + row_head * VALUE_DIM, live, VALUE_DIM)
        log_sum = tl.load(log_sums + row_head, live, other=0.0)
    slot = tl.load(row_slots + first_row).to(tl.int64)
    pages = page_table + slot * table_stride if PAGED else None

    output, log_sum = attend(
        query, rope_query, tile_position + token, scale, output, log_sum,
        keys + kv_head * KEY_HEAD_STRIDE, rope_keys, pages, first, unmasked_end, end,
        KEY_DIM, ROPE_DIM, VALUE_DIM, KV_HEADS, KEY_STRIDE, ROPE_STRIDE, False, BLOCK_KEYS, STAGES,
        None, 0,
    )  # fmt: skip

    if not PAGED and end < context_end:
        tl.debug_barrier()  # Every thread has read what is overwritten here.
        store_vectors(carried + row_head * VALUE_DIM, output, live, VALUE_DIM)
        tl.store(log_sums + row_head, log_sum, live)
        return
    if gate is not None:
        logit = tl.load(gate + row * gate_stride + head, live, other=0.0)
        output *= tl.sigmoid(logit.to(tl.float32))[:, None]
    store_vectors(outputs + row_head * VALUE_DIM, output, live, VALUE_DIM)
