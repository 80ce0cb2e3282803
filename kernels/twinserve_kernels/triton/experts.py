"""Experts for a batch, as matrix products over tiles of rows that share an expert.

Four launches: grouping, gate and up with the activation, down with the router's weight, and the
sum of each row's experts in a fixed order. Grids cover the worst case, and empty tiles leave at
once, so an expert that no live row chose is never read.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.triton.blocks import below, multiply_tile, select_matrix, swiglu
from twinserve_kernels.triton.grouping import group_by_expert
from twinserve_kernels.triton.launcher import Gpu, Launcher
from twinserve_kernels.triton.weights import GatedBlocks, Stack


class _Tiling(NamedTuple):
    columns: int
    step_bytes: int  # Of each row, per step of the sum.
    warps: int
    stages: int


# By rows per tile. The first two are bound by memory, and keep several programs' loads in flight
# on each processor. In the third, two programs share one, so that one computes while one stores.
_TILINGS = {16: _Tiling(64, 256, 4, 4), 64: _Tiling(128, 128, 4, 4), 128: _Tiling(128, 128, 8, 3)}
# Long sums make up for a tile so large that it has its processor to itself.
_LONG_SUM, _LONG_SUM_TILING = 1024, _Tiling(256, 128, 8, 4)
_SUM_BLOCK = 1024


def experts(
    launch: Launcher,
    x: Tensor,
    blocks: GatedBlocks,
    expert_ids: Tensor,
    expert_weights: Tensor,
    limit: float,
    addend: Tensor | None,
    live_rows: Tensor,
) -> Tensor:
    (rows, top_k), (count, hidden, width) = expert_ids.shape, blocks.down.shape
    tile_rows = choose_tile_rows(triton.next_power_of_2(rows) * top_k / count, x.itemsize)
    tiles = group_by_expert(launch, expert_ids, live_rows, count, tile_rows)
    table = tiles.experts, tiles.sizes, tiles.pairs

    activated = x.new_empty((tiles.pairs.numel(), width))
    constants = product_constants(launch.gpu, tile_rows, blocks.gate_up, x.itemsize)
    grid = triton.cdiv(2 * width, constants["COLUMNS"]), len(tiles.sizes)
    arguments = x, x.stride(0), *blocks.gate_up.operands, activated, float(limit)
    launch(_tiles_up, grid, *table, *arguments, TOP_K=top_k, **constants)

    by_pair = x.new_empty((rows * top_k, hidden))
    constants = product_constants(launch.gpu, tile_rows, blocks.down, x.itemsize)
    grid = triton.cdiv(hidden, constants["COLUMNS"]), len(tiles.sizes)
    operands = activated, *blocks.down.operands, expert_weights, by_pair
    launch(_tiles_down, grid, *table, *operands, **constants)

    out = x.new_empty((rows, hidden))
    block = min(triton.next_power_of_2(hidden), _SUM_BLOCK)
    launch(
        _sum_pairs,
        (rows, triton.cdiv(hidden, block)),
        by_pair,
        expert_ids,
        live_rows,
        addend,
        0 if addend is None else addend.stride(0),
        out,
        EXPERTS=count,
        TOP_K=top_k,
        HIDDEN=hidden,
        BLOCK=block,
    )
    return out


def choose_tile_rows(rows_per_expert: float, itemsize: int) -> int:
    # True fp32 products use no matrix unit, and larger tiles of them would spill.
    if rows_per_expert <= 8 or itemsize == 4:
        return 16
    return 64 if rows_per_expert <= 64 else 128


def product_constants(gpu: Gpu, tile_rows: int, matrices: Stack, itemsize: int) -> dict[str, int]:
    _, outputs, depth = matrices.shape
    # Decoding needs the registers that the largest tile would take.
    is_long = tile_rows == 128 and depth >= _LONG_SUM and not matrices.encoding
    tiling = _LONG_SUM_TILING if is_long else _TILINGS[tile_rows]
    fitting_stages = gpu.shared_memory // ((tile_rows + tiling.columns) * tiling.step_bytes)
    return matrices.constants | {
        "OUTPUTS": outputs,
        "DEPTH": depth,
        "ROWS": tile_rows,
        "COLUMNS": tiling.columns,
        "STEP": tiling.step_bytes // itemsize,
        "num_warps": tiling.warps,
        "num_stages": 2 if gpu.is_amd else min(tiling.stages, fitting_stages),
    }


@triton.jit
def _read_tile(tile_experts, tile_sizes, tile_pairs, ROWS: tl.constexpr):
    """This program's expert and its number of pairs, then by row: place, liveness and pair."""
    tile = tl.program_id(1).to(tl.int64)
    expert, size = tl.load(tile_experts + tile), tl.load(tile_sizes + tile)
    places = tile * ROWS + tl.arange(0, ROWS)
    live = tl.arange(0, ROWS) < size
    return expert.to(tl.int64), size, places, live, tl.where(live, tl.load(tile_pairs + places), 0)


@triton.jit
def _tiles_up(
    tile_experts,
    tile_sizes,
    tile_pairs,
    x,
    x_stride,
    gate_up,
    scales,
    activated,
    limit,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
):
    expert, size, places, live, pairs = _read_tile(tile_experts, tile_sizes, tile_pairs, ROWS)
    if size == 0:
        return
    rows = x + (pairs // TOP_K).to(tl.int64) * x_stride
    matrix, factors = select_matrix(gate_up, scales, expert, OUTPUTS, DEPTH, ENCODING, GROUP)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    projected = multiply_tile(
        rows, live, matrix, columns, 0, OUTPUTS, DEPTH, DEPTH, STEP, factors, ENCODING, GROUP
    )
    WIDTH: tl.constexpr = OUTPUTS // 2
    channels = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    mask = live[:, None] & below(channels, WIDTH)
    tl.store(activated + places[:, None] * WIDTH + channels, swiglu(projected, limit), mask)


@triton.jit
def _tiles_down(
    tile_experts,
    tile_sizes,
    tile_pairs,
    activated,
    down,
    scales,
    expert_weights,
    by_pair,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
):
    expert, size, places, live, pairs = _read_tile(tile_experts, tile_sizes, tile_pairs, ROWS)
    if size == 0:
        return
    shares = tl.load(expert_weights + pairs)
    rows = activated + places * DEPTH
    matrix, factors = select_matrix(down, scales, expert, OUTPUTS, DEPTH, ENCODING, GROUP)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = multiply_tile(
        rows, live, matrix, columns, 0, OUTPUTS, DEPTH, DEPTH, STEP, factors, ENCODING, GROUP
    )
    cells = pairs[:, None].to(tl.int64) * OUTPUTS + columns[None, :]
    mask = live[:, None] & below(columns, OUTPUTS)[None, :]
    tl.store(by_pair + cells, total * shares[:, None], mask)


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def _sum_pairs(
    by_pair,
    expert_ids,
    live_rows,
    addend,
    addend_stride,
    out,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = below(columns, HIDDEN)
    live = row < tl.load(live_rows)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        expert = tl.load(expert_ids + pair)
        computed = tl.where(live & (expert >= 0) & (expert < EXPERTS), HIDDEN, 0)
        total += tl.load(by_pair + pair * HIDDEN + columns, columns < computed, other=0.0)
    if addend is not None:
        total += tl.load(addend + row * addend_stride + columns, inside)
    tl.store(out + row * HIDDEN + columns, total, inside)
