"""Sparse attention's index: append each token, pool each whole group, and pick the best groups.

A row's choice depends only on the tokens up to it, so not on how its prompt was chunked.
"""

from typing import NamedTuple

from numba import int64

from twinserve_kernels.cpu.activations import LOWEST, exp
from twinserve_kernels.cpu.kernel import Kernel, compiled, inlined
from twinserve_kernels.cpu.kv_cache import PagedCache, cached_token
from twinserve_kernels.cpu.norms import Norm, add_scaled, normalize
from twinserve_kernels.cpu.pointers import (
    Floats,
    Ints,
    Rows,
    clear,
    copy,
    stack_floats,
    stack_pointers,
)
from twinserve_kernels.cpu.ranking import find_largest
from twinserve_kernels.cpu.simd import (
    LANES,
    fma,
    load,
    load_part,
    maximum,
    splat,
    store_part,
    sum_lanes,
)
from twinserve_kernels.cpu.tile import TILE_ROWS, Tile

_multiply_keys = Tile().build()


class Index(NamedTuple):
    heads: int
    dim: int
    group_size: int
    kept_groups: int
    key_norm: Norm
    key_bias: Floats
    place_bias: Rows


class Selected(NamedTuple):
    groups: Ints
    last: Ints
    size: int


@inlined
def _cached_key(cache: PagedCache, layer: Index, row: int, position: int) -> Floats:
    """The token's gate follows it."""
    return cached_token(cache, row, 0, position) + (cache.width - 2 * layer.dim)


@Kernel
def append_index(row: int, key: Rows, gate: Rows, layer: Index, cache: PagedCache) -> None:
    position, dim = int64(cache.positions[row]), layer.dim
    cached, total = _cached_key(cache, layer, row, position), 0.0
    for channel in range(dim):
        total += key[row][channel]
    for channel in range(dim):
        cached[channel] = key[row][channel] - total / dim
    normalize(cached, dim, layer.key_norm, cached)
    add_scaled(cached, layer.key_bias, 1.0, dim)
    copy(cached + dim, gate[row], dim)
    add_scaled(cached + dim, layer.place_bias[position % layer.group_size], 1.0, dim)


@Kernel
def pool_groups(row: int, layer: Index, cache: PagedCache) -> None:
    end, dim = int64(cache.positions[row]) + 1, layer.dim
    if end % layer.group_size:
        return
    for i in range(0, dim, LANES):
        peak, total, pooled = splat(LOWEST), splat(0.0), splat(0.0)
        for position in range(end - layer.group_size, end):
            peak = maximum(load_part(_cached_key(cache, layer, row, position) + dim, i, dim), peak)
        for position in range(end - layer.group_size, end):
            key = _cached_key(cache, layer, row, position)
            weight = exp(load_part(key + dim, i, dim) - peak)
            pooled = fma(weight, load_part(key, i, dim), pooled)
            total += weight
        store_part(_cached_key(cache, layer, row, end - 1), i, dim, pooled / total)


@compiled
def _score(
    row: int,
    query: Floats,
    head_weights: Floats,
    groups: int,
    layer: Index,
    cache: PagedCache,
    scores: Floats,
) -> None:
    """Heads lie in the lanes."""
    panel, products = stack_floats(layer.dim * LANES), stack_floats(TILE_ROWS * LANES)
    keys = stack_pointers(TILE_ROWS)
    clear(scores, groups)
    for first_head in range(0, layer.heads, LANES):
        clear(panel, layer.dim * LANES)
        for lane in range(min(LANES, layer.heads - first_head)):
            for channel in range(layer.dim):
                panel[channel * LANES + lane] = query[(first_head + lane) * layer.dim + channel]
        weights = load_part(head_weights, first_head, layer.heads)
        for first in range(0, groups, TILE_ROWS):
            count = min(TILE_ROWS, groups - first)
            for i in range(count):
                keys[i] = _cached_key(cache, layer, row, (first + i + 1) * layer.group_size - 1)
            _multiply_keys(keys, 0, count, layer.dim, panel, products, panel, 0)
            for i in range(count):
                scores[first + i] += sum_lanes(maximum(0.0, load(products + i * LANES)) * weights)


@Kernel
def select_groups(
    row: int, query: Rows, head_weights: Rows, layer: Index, cache: PagedCache, out: Selected
) -> None:
    groups, unfinished = divmod(int64(cache.positions[row]) + 1, layer.group_size)
    kept, chosen = min(groups, layer.kept_groups), out.groups + row * (layer.kept_groups + 1)
    scores = stack_floats(groups)
    if kept < groups:
        _score(row, query[row], head_weights[row], groups, layer, cache, scores)
        find_largest(scores, groups, kept, chosen)
    else:
        for group in range(groups):
            chosen[group] = group
    chosen[kept] = groups
    out.last[row] = kept * layer.group_size + unfinished - 1
