"""Sparse attention's index: append each token, pool each whole group, and pick the best groups.

Grids and scratch follow the page table's width and not the lengths, so decode can be captured
and a warm-up sees the peak of memory. A row with no more groups than it keeps scores nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.batch import PAGE_SIZE, Batch
from twinserve_kernels.parameters import IndexParameters, Selection
from twinserve_kernels.triton.attention_append import BATCH_PARAMETERS, batch_arguments
from twinserve_kernels.triton.attention_softmax import load_vectors, padded
from twinserve_kernels.triton.kv_cache import PAGE, cache_line
from twinserve_kernels.triton.launcher import Launcher
from twinserve_kernels.triton.ranking import LOWEST_KEY, to_key

MOST_SCORES = 1 << 26
"""Rows are scored a window at a time, which bounds the scratch memory."""

_SCORED_GROUPS = tl.constexpr(64)
_RANKED_GROUPS = tl.constexpr(1024)
_DIGIT_BITS = tl.constexpr(4)
_DIGITS = tl.constexpr(1 << _DIGIT_BITS.value)


def select_tokens(
    launch: Launcher,
    query: Tensor,
    head_weights: Tensor,
    key: Tensor,
    gate: Tensor,
    layer: IndexParameters,
    cache: Tensor,
    batch: Batch,
) -> Selection:
    rows, located = len(query), batch_arguments(batch)
    cache = cache.view(key.dtype)
    index = cache[..., -2 * layer.dim :]
    form = {"DIM": layer.dim, "WIDTH": cache.shape[-1], "SIZE": layer.group_size}
    launch(
        _append_index,
        (rows,),
        *(key, key.stride(0), gate, gate.stride(0), layer.key_norm.weight, layer.key_bias),
        *(layer.key_norm.eps, layer.place_bias, index, *located),
        **form,
        num_warps=1,
    )
    # With one warp, a key is read before it is overwritten.
    launch(_pool_groups, (rows,), index, *located, **form, num_warps=1)

    most_groups = triton.cdiv(batch.page_table.shape[1] * PAGE_SIZE, layer.group_size)
    window = max(1, min(rows, MOST_SCORES // most_groups))
    scores = query.new_empty((window, most_groups), dtype=torch.int32)
    groups = scores.new_empty((rows, layer.kept_groups + 1))
    last = scores.new_empty(rows)
    blocks = triton.cdiv(most_groups, _SCORED_GROUPS.value)
    for first in range(0, rows, window):
        count = min(window, rows - first)
        launch(
            _score_groups,
            (count, min(blocks, triton.cdiv(4 * launch.gpu.processors, count))),
            *(query, query.stride(0), head_weights, head_weights.stride(0), index),
            *(scores, most_groups, first, *located),
            **form,
            HEADS=layer.heads,
            KEPT=layer.kept_groups,
        )
        launch(
            _select_groups,
            (count,),
            *(scores, most_groups, first, groups, last, batch.positions, batch.live_rows),
            SIZE=layer.group_size,
            KEPT=layer.kept_groups,
            num_warps=8,
        )
    return Selection(groups, last, layer.group_size)


@triton.jit
def _cached_keys(index, pages, position, WIDTH: tl.constexpr):
    """A token's gate follows its key."""
    return index + cache_line(tl.load(pages + position // PAGE), position, 1) * WIDTH


@triton.jit(do_not_specialize=BATCH_PARAMETERS)
def _append_index(
    keys, key_stride, gates, gate_stride, weight, bias, eps, place_bias, index,
    positions, row_slots, live_rows, page_table, table_stride,
    DIM: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, padded(DIM))
    if row >= tl.load(live_rows):
        return
    position, inside = tl.load(positions + row), channel < DIM
    key = tl.load(keys + row * key_stride + channel, inside, other=0.0).to(tl.float32)
    key = tl.where(inside, key - tl.sum(key) / DIM, 0.0)
    key *= tl.rsqrt(tl.sum(key * key) / DIM + eps) * tl.load(weight + channel, inside)
    pages = page_table + tl.load(row_slots + row).to(tl.int64) * table_stride
    cached = _cached_keys(index, pages, position, WIDTH) + channel
    tl.store(cached, key + tl.load(bias + channel, inside), inside)
    gate = tl.load(gates + row * gate_stride + channel, inside).to(tl.float32)
    tl.store(
        cached + DIM, gate + tl.load(place_bias + position % SIZE * DIM + channel, inside), inside
    )


@triton.jit(do_not_specialize=BATCH_PARAMETERS)
def _pool_groups(
    index, positions, row_slots, live_rows, page_table, table_stride,
    DIM: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    position = tl.load(positions + row)
    if (row >= tl.load(live_rows)) | ((position + 1) % SIZE != 0):
        return
    pages = page_table + tl.load(row_slots + row).to(tl.int64) * table_stride
    back, channel = tl.arange(0, padded(SIZE)), tl.arange(0, padded(DIM))
    cached = _cached_keys(index, pages, position - back % SIZE, WIDTH)
    gates = load_vectors(cached + DIM, back < SIZE, DIM).to(tl.float32)
    gates = tl.where((back < SIZE)[:, None], gates, -float("inf"))
    weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    pooled = tl.sum(weights * load_vectors(cached, back < SIZE, DIM).to(tl.float32), 0)
    own = _cached_keys(index, pages, position, WIDTH)
    tl.store(own + channel, pooled / tl.sum(weights, 0), channel < DIM)


@triton.jit(do_not_specialize=["score_stride", "first_row", *BATCH_PARAMETERS])
def _score_groups(
    queries, query_stride, head_weights, weight_stride, index, scores, score_stride, first_row,
    positions, row_slots, live_rows, page_table, table_stride,
    DIM: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, HEADS: tl.constexpr,
    KEPT: tl.constexpr,
):  # fmt: skip
    """Scores are stored as ranking keys. A row's programs take its blocks of groups in turn."""
    row = first_row + tl.program_id(0).to(tl.int64)
    groups, start = (tl.load(positions + row) + 1) // SIZE, tl.program_id(1) * _SCORED_GROUPS
    if (row >= tl.load(live_rows)) | (groups <= tl.maximum(start, KEPT)):
        return
    head = tl.arange(0, padded(HEADS))
    query = load_vectors(queries + row * query_stride + head * DIM, head < HEADS, DIM)
    weights = tl.load(head_weights + row * weight_stride + head, head < HEADS, other=0.0)
    pages = page_table + tl.load(row_slots + row).to(tl.int64) * table_stride
    for first in range(start, groups, tl.num_programs(1) * _SCORED_GROUPS):
        group = first + tl.arange(0, _SCORED_GROUPS)
        cached = _cached_keys(index, pages, tl.minimum(group + 1, groups) * SIZE - 1, WIDTH)
        keys = load_vectors(cached, group < groups, DIM)
        products = tl.dot(keys, tl.trans(query), input_precision="ieee")
        score = tl.sum(tl.maximum(products, 0.0) * weights.to(tl.float32)[None, :], 1)
        tl.store(scores + tl.program_id(0) * score_stride + group, to_key(score), group < groups)


@triton.jit(do_not_specialize=["score_stride", "first_row", "positions", "live_rows"])
def _select_groups(
    scores, score_stride, first_row, chosen, last, positions, live_rows,
    SIZE: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    row = first_row + tl.program_id(0)
    if row >= tl.load(live_rows):
        return
    tokens, lane = tl.load(positions + row) + 1, tl.arange(0, _RANKED_GROUPS)
    groups = tokens // SIZE
    scores += tl.program_id(0) * score_stride
    chosen += row * (KEPT + 1)
    if groups <= KEPT:
        for first in range(0, groups, _RANKED_GROUPS):
            tl.store(chosen + first + lane, first + lane, first + lane < groups)
    else:
        least, above = _find_least_kept(scores, groups, KEPT)
        taken, ties_left = 0, KEPT - above
        for first in range(0, groups, _RANKED_GROUPS):
            keys = tl.load(scores + first + lane, first + lane < groups, other=LOWEST_KEY)
            ties = (keys == least).to(tl.int32)
            takes = (keys > least) | ((keys == least) & (tl.cumsum(ties, 0) <= ties_left))
            tl.store(chosen + taken + tl.cumsum(takes.to(tl.int32), 0) - 1, first + lane, takes)
            taken += tl.sum(takes.to(tl.int32))
            ties_left -= tl.sum(ties)
    kept = tl.minimum(groups, KEPT)
    tl.store(chosen + kept, groups)
    tl.store(last + row, kept * SIZE + tokens % SIZE - 1)


@triton.jit
def _find_least_kept(scores, groups, KEPT: tl.constexpr):
    """The KEPT-th largest key, found a digit at a time, and how many keys are larger."""
    least, above = tl.full([], LOWEST_KEY, tl.int32), 0
    digit = tl.arange(0, _DIGITS)
    for place in range(32 // _DIGIT_BITS):
        bounds = least + (digit << (32 - _DIGIT_BITS * (place + 1)))
        counts = tl.zeros(digit.shape, tl.int32)
        for first in range(0, groups, _RANKED_GROUPS):
            group = first + tl.arange(0, _RANKED_GROUPS)
            keys = tl.load(scores + group, group < groups, other=LOWEST_KEY)
            counts += tl.sum((keys[None, :] >= bounds[:, None]).to(tl.int32), 1)
        least = tl.max(tl.where(counts >= KEPT, bounds, LOWEST_KEY))
        above = tl.maximum(above, tl.max(tl.where(counts < KEPT, counts, 0)))
    return least, above
