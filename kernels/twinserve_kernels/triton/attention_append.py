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


def append_gqa(
    launch: Launcher, qkv: Tensor, layer: GqaParameters, cache: Tensor, batch: Batch
) -> Tensor:
    """Returns the queries, [T, heads, head_dim]."""
    queries = qkv.new_empty((len(qkv), layer.heads, layer.head_dim))
    launch(
        _append_gqa_kernel,
        (len(qkv), 3),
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
        (len(query), 3 if layer.rope_dim else 1),
        *(query, query.stride(0), latent, latent.stride(0), rope, cache, layer.rotary),
        *_norm_arguments(layer.latent_norm),
        *batch_arguments(batch),
        HEADS=layer.heads,
        LATENT_DIM=layer.latent_dim,
        NOPE_DIM=layer.nope_dim,
        ROPE_DIM=layer.rope_dim,
        num_warps=2,
    )
    return rope


def batch_arguments(batch: Batch) -> tuple[Tensor | int, ...]:
    table = batch.page_table
    return batch.positions, batch.row_slots, batch.live_rows, table, table.stride(0)


BATCH_PARAMETERS = ("positions", "row_slots", "live_rows", "page_table", "table_stride")
"""The kernel parameters that take `batch_arguments`, on none of which a kernel may specialise."""


def _norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)


@triton.jit(do_not_specialize=BATCH_PARAMETERS)
def _append_gqa_kernel(
    qkv, qkv_stride, queries, cache, rotary, query_weight, query_eps, key_weight, key_eps,
    positions, row_slots, live_rows, page_table, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A row's three programs take its queries, keys and values."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, slot = tl.load(positions + row), tl.load(row_slots + row)
    if row >= tl.load(live_rows):
        return
    source = qkv + row * qkv_stride
    if part == 0:
        target = queries + row * HEADS * DIM
        _move(source, DIM, target, DIM, query_weight, query_eps, rotary, position, HEADS, DIM)
    else:
        target = cache + _line_of(page_table, table_stride, slot, position, KV_HEADS) * 2 * DIM
        source += HEADS * DIM
        STRIDE: tl.constexpr = PAGE * 2 * DIM
        if part == 1:
            _move(source, DIM, target, STRIDE, key_weight, key_eps, rotary, position, KV_HEADS, DIM)
        else:
            source += KV_HEADS * DIM
            _move(source, DIM, target + DIM, STRIDE, None, 0.0, None, position, KV_HEADS, DIM)


@triton.jit(do_not_specialize=BATCH_PARAMETERS)
def _append_mla_kernel(
    query, query_stride, latent, latent_stride, rope_queries, cache, rotary, weight, eps,
    positions, row_slots, live_rows, page_table, table_stride,
    HEADS: tl.constexpr, LATENT_DIM: tl.constexpr, NOPE_DIM: tl.constexpr, ROPE_DIM: tl.constexpr,
):  # fmt: skip
    """A row's three programs take its latent, its rope key and its rope queries."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, slot = tl.load(positions + row), tl.load(row_slots + row)
    if row >= tl.load(live_rows):
        return
    source = latent + row * latent_stride
    target = cache + _line_of(page_table, table_stride, slot, position, 1) * (LATENT_DIM + ROPE_DIM)
    if part == 0:
        _move(source, 0, target, 0, weight, eps, None, position, 1, LATENT_DIM)
    elif ROPE_DIM > 0:
        if part == 1:
            source += LATENT_DIM
            _move(source, 0, target + LATENT_DIM, 0, None, 0.0, rotary, position, 1, ROPE_DIM)
        else:
            source = query + row * query_stride + NOPE_DIM
            target = rope_queries + row * HEADS * ROPE_DIM
            STRIDE: tl.constexpr = NOPE_DIM + ROPE_DIM
            _move(source, STRIDE, target, ROPE_DIM, None, 0.0, rotary, position, HEADS, ROPE_DIM)


@triton.jit
def _line_of(page_table, table_stride, slot, position, HEADS: tl.constexpr):
    page = tl.load(page_table + slot.to(tl.int64) * table_stride + position // PAGE)
    return cache_line(page, position, HEADS)


@triton.jit
def _move(
    source, SOURCE_STRIDE: tl.constexpr, target, TARGET_STRIDE: tl.constexpr,
    weight, eps, rotary, position, HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Copies HEADS vectors, normalised if there is a `weight` and rotated if there is a table."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))
    channel = tl.arange(0, padded(DIM))[None, :]
    live, inside = head < HEADS, channel < DIM
    starts = source + head * SOURCE_STRIDE
    x = load_vectors(starts, live, DIM).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= inverse_rms * tl.load(weight + channel, inside, other=0.0)
    if rotary is not None:
        HALF: tl.constexpr = DIM // 2
        opposite = (channel + HALF) % DIM
        partner = tl.load(starts[:, None] + opposite, live[:, None], other=0.0).to(tl.float32)
        if weight is not None:
            partner *= inverse_rms * tl.load(weight + opposite)
        cosines = rotary + position.to(tl.int64) * DIM + channel % HALF
        sine = tl.load(cosines + HALF)
        x = x * tl.load(cosines) + partner * tl.where(channel < HALF, -sine, sine)
    store_vectors(target + head * TARGET_STRIDE, x, live, DIM)
