"""The paged cache, and the kernels that prepare a row's queries and append its key and value.

A layer's cache is [pages, heads, PAGE_SIZE, width].
"""

from typing import NamedTuple

from numba import int64

from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.cpu.fp8 import narrow
from twinserve_kernels.cpu.kernel import Kernel, compiled, inlined
from twinserve_kernels.cpu.norms import Norm, normalize
from twinserve_kernels.cpu.pointers import Floats, Ints, Rows, copy, is_null, stack_floats
from twinserve_kernels.cpu.simd import LANES, load_part, store_part


class PagedCache(NamedTuple):
    """One layer's cache, and where the rows of a batch are in it."""

    pages: Rows
    heads: int
    width: int  # in floats, of which an FP8 channel is a quarter
    is_fp8: bool
    page_table: Ints
    page_table_stride: int
    row_slots: Ints
    positions: Ints


class Gqa(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rows
    query_norm: Norm
    key_norm: Norm


class Mla(NamedTuple):
    heads: int
    latent_dim: int
    nope_dim: int
    rope_dim: int
    rotary: Rows
    latent_norm: Norm


@inlined
def cached_token(cache: PagedCache, row: int, head: int, position: int) -> Floats:
    """The channels of the token at `position` in the sequence of `row`."""
    page = cache.page_table[cache.row_slots[row] * cache.page_table_stride + position // PAGE_SIZE]
    return cache.pages[page] + (head * PAGE_SIZE + position % PAGE_SIZE) * cache.width


@inlined
def _store_token(cache: PagedCache, row: int, head: int, channels: Floats, count: int) -> None:
    token = cached_token(cache, row, head, cache.positions[row])
    if cache.is_fp8:
        narrow(token, channels, count)
    else:
        copy(token, channels, count)


@compiled
def _rotate(x: Floats, width: int, rotary: Rows, position: int, out: Floats) -> None:
    """`out` may be `x` if there is a `rotary`. Without one, this copies."""
    if is_null(rotary[0]):
        copy(out, x, width)
        return
    half = width // 2
    for i in range(0, half, LANES):
        cos, sin = load_part(rotary[position], i, half), load_part(rotary[position] + half, i, half)
        low, high = load_part(x, i, half), load_part(x + half, i, half)
        store_part(out, i, half, low * cos - high * sin)
        store_part(out + half, i, half, high * cos + low * sin)


@Kernel
def append_gqa(row: int, qkv: Rows, layer: Gqa, cache: PagedCache) -> None:
    """Normalises and rotates the queries and keys in place."""
    position, width = int64(cache.positions[row]), layer.head_dim
    for head in range(layer.heads + layer.kv_heads):
        x = qkv[row] + head * width
        norm = layer.query_norm if head < layer.heads else layer.key_norm
        if not is_null(norm.weight):
            normalize(x, width, norm, x)
        _rotate(x, width, layer.rotary, position, x)
    channels = stack_floats(2 * width)
    for head in range(layer.kv_heads):
        key = qkv[row] + (layer.heads + head) * width
        copy(channels, key, width)
        copy(channels + width, key + layer.kv_heads * width, width)
        _store_token(cache, row, head, channels, 2 * width)


@Kernel
def append_mla(
    row: int, query: Rows, latent: Rows, layer: Mla, cache: PagedCache, absorbed: Rows
) -> None:
    """Also fills the rope channels of `absorbed`, which is [T, heads, latent_dim + rope_dim]."""
    position, rope_dim = int64(cache.positions[row]), layer.rope_dim
    token = stack_floats(layer.latent_dim + rope_dim)
    normalize(latent[row], layer.latent_dim, layer.latent_norm, token)
    key = latent[row] + layer.latent_dim
    _rotate(key, rope_dim, layer.rotary, position, token + layer.latent_dim)
    _store_token(cache, row, 0, token, layer.latent_dim + rope_dim)
    for head in range(layer.heads):
        source = query[row] + head * (layer.nope_dim + rope_dim) + layer.nope_dim
        target = absorbed[row] + head * (layer.latent_dim + rope_dim) + layer.latent_dim
        _rotate(source, rope_dim, layer.rotary, position, target)
