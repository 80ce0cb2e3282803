"""Norms, rotary embedding and the cache write of a step's new tokens, in one launch.

Queries go to a new tensor: rotated in place, a channel could be overwritten before the thread
that holds its partner has read it.
"""

import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import GqaParameters, MlaParameters, Norm
from twinserve_kernels.triton.attention_softmax import load_vectors, padded, store_vectors
from twinserve_kernels.triton.kv_cache import PAGE, cache_line
from twinserve_kernels.triton.launcher import Launcher

_VECTORS = tl.constexpr(16)
"""How many (row, head) vectors a program moves."""


def append_gqa(
    launch: Launcher, qkv: Tensor, layer: GqaParameters, cache: Tensor, batch: Batch
) -> Tensor:
    """Returns the queries, [T, heads, head_dim]."""
    queries = qkv.new_empty((len(qkv), layer.heads, layer.head_dim))
    launch(
        _append_gqa_kernel,
        _grid(len(qkv), layer.heads, layer.kv_heads, layer.kv_heads),
        *(qkv, qkv.stride(0), queries, cache, layer.rotary),
        *(*_norm_arguments(layer.query_norm), *_norm_arguments(layer.key_norm)),
        *batch_arguments(batch),
        HEADS=layer.heads,
        KV_HEADS=layer.kv_heads,
        DIM=layer.head_dim,
    )
    return queries


def append_mla(
    launch: Launcher,
    query: Tensor,
    latent: Tensor,
    layer: MlaParameters,
    cache: Tensor,
    batch: Batch,
) -> Tensor | None:
    """Returns the rope channels of the queries, [T, heads, rope_dim], if there are any."""
    rope = query.new_empty((len(query), layer.heads, layer.rope_dim)) if layer.rope_dim else None
    launch(
        _append_mla_kernel,
        _grid(len(query), 1, 1, layer.heads),
        *(query, query.stride(0), latent, latent.stride(0), rope, cache, layer.rotary),
        *_norm_arguments(layer.latent_norm),
        *batch_arguments(batch),
        HEADS=layer.heads,
        LATENT_DIM=layer.latent_dim,
        NOPE_DIM=layer.nope_dim,
        ROPE_DIM=layer.rope_dim,
        WIDTH=cache.shape[-1],
        num_warps=8,
    )
    return rope


def batch_arguments(batch: Batch) -> tuple[Tensor | int, ...]:
    table = batch.page_table
    return batch.positions, batch.row_slots, batch.live_rows, table, table.stride(0)


BATCH_PARAMETERS = ("positions", "row_slots", "live_rows", "page_table", "table_stride")
"""The kernel parameters that take `batch_arguments`, on none of which a kernel may specialise."""


def _grid(rows: int, *head_counts: int) -> tuple[int]:
    return (sum(triton.cdiv(rows * heads, _VECTORS.value) for heads in head_counts),)


def _norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)


@triton.jit(do_not_specialize=BATCH_PARAMETERS)
def _append_gqa_kernel(
    qkv, qkv_stride, queries, cache, rotary, query_weight, query_eps, key_weight, key_eps,
    positions, row_slots, live_rows, page_table, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """The first programs take the queries, the next the keys, and the rest the values."""
    rows, block = tl.load(live_rows), tl.program_id(0)
    query_blocks, key_blocks = tl.cdiv(rows * HEADS, _VECTORS), tl.cdiv(rows * KV_HEADS, _VECTORS)
    if block < query_blocks:
        row, head, position, live = _vectors(block, positions, rows, HEADS)
        source, target = qkv + row * qkv_stride + head * DIM, queries + (row * HEADS + head) * DIM
        _move(source, target, live, query_weight, query_eps, rotary, position, DIM)
    elif block < query_blocks + 2 * key_blocks:
        block -= query_blocks
        row, head, position, live = _vectors(block % key_blocks, positions, rows, KV_HEADS)
        line = _lines(row_slots, page_table, table_stride, row, position, live, KV_HEADS)
        source = qkv + row * qkv_stride + (HEADS + head) * DIM
        target = cache + (line + head * PAGE) * 2 * DIM
        if block < key_blocks:
            _move(source, target, live, key_weight, key_eps, rotary, position, DIM)
        else:
            _move(source + KV_HEADS * DIM, target + DIM, live, None, 0.0, None, position, DIM)


@triton.jit(do_not_specialize=BATCH_PARAMETERS)
def _append_mla_kernel(
    query, query_stride, latent, latent_stride, rope_queries, cache, rotary, weight, eps,
    positions, row_slots, live_rows, page_table, table_stride,
    HEADS: tl.constexpr, LATENT_DIM: tl.constexpr, NOPE_DIM: tl.constexpr, ROPE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """The first programs take the latents, the next the rope keys, and the rest the queries."""
    rows, block = tl.load(live_rows), tl.program_id(0)
    key_blocks = tl.cdiv(rows, _VECTORS)
    if block < 2 * key_blocks:
        row, head, position, live = _vectors(block % key_blocks, positions, rows, 1)
        line = _lines(row_slots, page_table, table_stride, row, position, live, 1)
        source, target = latent + row * latent_stride, cache + line * WIDTH
        if block < key_blocks:
            _move(source, target, live, weight, eps, None, position, LATENT_DIM)
        elif ROPE_DIM > 0:
            source, target = source + LATENT_DIM, target + LATENT_DIM
            _move(source, target, live, None, 0.0, rotary, position, ROPE_DIM)
    elif ROPE_DIM > 0:
        row, head, position, live = _vectors(block - 2 * key_blocks, positions, rows, HEADS)
        source = query + row * query_stride + head * (NOPE_DIM + ROPE_DIM) + NOPE_DIM
        rotated = rope_queries + (row * HEADS + head) * ROPE_DIM
        _move(source, rotated, live, None, 0.0, rotary, position, ROPE_DIM)


@triton.jit
def _vectors(block, positions, rows, HEADS: tl.constexpr):
    """The row, head and position of each vector in a block, and whether its row is live."""
    vector = block * _VECTORS + tl.arange(0, _VECTORS)
    row = (vector // HEADS).to(tl.int64)
    return row, vector % HEADS, tl.load(positions + row, row < rows, other=0), row < rows


@triton.jit
def _lines(row_slots, page_table, table_stride, row, position, live, HEADS: tl.constexpr):
    slot = tl.load(row_slots + row, live, other=0).to(tl.int64)
    return cache_line(tl.load(page_table + slot * table_stride + position // PAGE), position, HEADS)


@triton.jit
def _move(source, target, live, weight, eps, rotary, position, DIM: tl.constexpr):
    """Copies vectors, normalised if there is a `weight` and rotated if there is a table."""
    channel = tl.arange(0, padded(DIM))[None, :]
    x = load_vectors(source, live, DIM).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= inverse_rms * tl.load(weight + channel, channel < DIM, other=0.0)
    if rotary is not None:
        HALF: tl.constexpr = DIM // 2
        opposite = (channel + HALF) % DIM
        partner = tl.load(source[:, None] + opposite, live[:, None], other=0.0).to(tl.float32)
        if weight is not None:
            partner *= inverse_rms * tl.load(weight + opposite)
        cosines = rotary + position.to(tl.int64)[:, None] * DIM + channel % HALF
        sine = tl.load(cosines + HALF)
        x = x * tl.load(cosines) + partner * tl.where(channel < HALF, -sine, sine)
    store_vectors(target, x, live, DIM)
