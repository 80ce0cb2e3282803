"""Deals (row, expert) pairs into tiles of one expert each, in one launch and with no atomics.

A pair is an index into the flattened expert ids. An expert that `n` pairs and `e` experts precede
starts at tile `n // tile_rows + e`. That always leaves room for its predecessor, and lets each
expert place its pairs without waiting for the others. Tiles in the gaps are empty.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.triton.blocks import register_budget
from twinserve_kernels.triton.launcher import Launcher

# Pairs read at once, and the warps that read them.
_SMALL_SCAN, _LARGE_SCAN = (512, 4), (4096, 16)


@dataclass(frozen=True, slots=True)
class ExpertTiles:
    experts: Tensor  # [tiles]
    sizes: Tensor  # [tiles], from 0 to tile_rows
    pairs: Tensor  # [tiles, tile_rows], uninitialised past a tile's size


def group_by_expert(
    launch: Launcher, expert_ids: Tensor, live_rows: Tensor, experts: int, tile_rows: int
) -> ExpertTiles:
    """Leaves out pad rows, and ids that name no expert."""
    rows, top_k = expert_ids.shape
    count = rows * top_k // tile_rows + experts
    new = expert_ids.new_empty
    tiles = ExpertTiles(new(count), new(count), new((count, tile_rows)))
    few = triton.next_power_of_2(rows) * top_k <= 2 * _SMALL_SCAN[0]
    block, warps = _SMALL_SCAN if few else _LARGE_SCAN
    launch(
        _group_pairs,
        (experts,),
        expert_ids,
        live_rows,
        tiles.experts,
        tiles.sizes,
        tiles.pairs,
        count,
        TOP_K=top_k,
        ROWS=tile_rows,
        BLOCK=block,
        num_warps=warps,
        **register_budget(launch.gpu, 128),
    )
    return tiles


# Ids of unknown alignment load one to a thread, which is the layout that the scatter needs.
@triton.jit(
    do_not_specialize=["tile_count"], do_not_specialize_on_alignment=["expert_ids", "live_rows"]
)
def _group_pairs(
    expert_ids,
    live_rows,
    tile_experts,
    tile_sizes,
    tile_pairs,
    tile_count,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One expert. Each lane counts and then places its own pairs, so the scans need no barrier."""
    expert = tl.program_id(0)
    pair_count = tl.load(live_rows) * TOP_K
    lanes = tl.arange(0, BLOCK)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pair_count, BLOCK):
        ids = tl.load(expert_ids + start + lanes, start + lanes < pair_count, other=-1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
        own += (ids == expert).to(tl.int32)
    preceding, size = tl.sum(earlier), tl.sum(own)
    first_tile = preceding // ROWS + expert

    places = first_tile * ROWS + tl.cumsum(own, 0) - own
    for start in range(0, pair_count, BLOCK):
        ids = tl.load(expert_ids + start + lanes, start + lanes < pair_count, other=-1)
        tl.store(tile_pairs + places, start + lanes, ids == expert)
        places += (ids == expert).to(tl.int32)

    is_last = expert == tl.num_programs(0) - 1
    end_tile = tl.where(is_last, tile_count, (preceding + size) // ROWS + expert + 1)
    for start in range(first_tile, end_tile, BLOCK):
        tiles = start + lanes
        remaining = tl.maximum(size - (tiles - first_tile) * ROWS, 0)
        tl.store(tile_experts + tiles, expert, tiles < end_tile)
        tl.store(tile_sizes + tiles, tl.minimum(remaining, ROWS), tiles < end_tile)
