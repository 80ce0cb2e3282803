"""Experts or an MLP for a few rows, as matrix-vector products in two launches.

So few rows seldom share an expert, and a launch costs as much as reading megabytes. Nothing is
grouped, and the second launch also sums each row's experts. A program takes only a few rows of a
matrix and asks for them all at once, which keeps enough loads in flight even for one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.triton.blocks import below, register_budget, swiglu
from twinserve_kernels.triton.decoders import decode
from twinserve_kernels.triton.launcher import Launcher
from twinserve_kernels.triton.weights import GatedBlocks

MOST_ROWS = 4
_WEIGHTS_AT_ONCE = 8192  # 64 for each thread of four warps.


def gated_blocks(
    launch: Launcher,
    x: Tensor,
    blocks: GatedBlocks,
    expert_ids: Tensor | None,
    expert_weights: Tensor | None,
    limit: float,
    addend: Tensor | None,
    live_rows: Tensor,
) -> Tensor:
    """Without `expert_ids` and `expert_weights`, every row takes block 0."""
    rows, (count, hidden, width) = len(x), blocks.down.shape
    top_k = 1 if expert_ids is None else expert_ids.shape[1]
    sizes = {"EXPERTS": count, "TOP_K": top_k, "HIDDEN": hidden, "WIDTH": width}

    # Rows vary fastest in both grids, so those that do share an expert meet in the L2 cache.
    activated = x.new_empty((rows * top_k, width))
    step = min(triton.next_power_of_2(hidden), _WEIGHTS_AT_ONCE // 2)
    columns = min(_WEIGHTS_AT_ONCE // step, triton.next_power_of_2(2 * width))
    launch(
        _vectors_up,
        (rows * top_k, triton.cdiv(2 * width, columns)),
        x,
        x.stride(0),
        *blocks.gate_up.operands,
        expert_ids,
        live_rows,
        activated,
        float(limit),
        **sizes,
        **blocks.gate_up.constants,
        COLUMNS=columns,
        STEP=step,
        **register_budget(launch.gpu, 128 if blocks.gate_up.encoding else 32 * x.itemsize),
    )

    out = x.new_empty((rows, hidden))
    top_block = triton.next_power_of_2(top_k)
    step = min(triton.next_power_of_2(width), _WEIGHTS_AT_ONCE // top_block)
    launch(
        _vectors_down,
        (rows, hidden),
        activated,
        *blocks.down.operands,
        expert_ids,
        expert_weights,
        live_rows,
        addend,
        0 if addend is None else addend.stride(0),
        out,
        **sizes,
        **blocks.down.constants,
        TOP_BLOCK=top_block,
        STEP=step,
        num_warps=min(triton.cdiv(top_block * step, 1024), 4),
    )
    return out


@triton.jit
def _find_experts(expert_ids, live_rows, pairs, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """The experts of `pairs`, and whether each is to be computed."""
    experts = tl.zeros_like(pairs) if expert_ids is None else tl.load(expert_ids + pairs)
    wanted = (pairs < tl.load(live_rows) * TOP_K) & (experts >= 0) & (experts < EXPERTS)
    return experts.to(tl.int64), wanted


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def _vectors_up(
    x,
    x_stride,
    gate_up,
    scales,
    expert_ids,
    live_rows,
    activated,
    limit,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
):
    pair = tl.program_id(0)
    expert, wanted = _find_experts(expert_ids, live_rows, pair, EXPERTS, TOP_K)
    if not wanted:
        return
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    matrix_rows = gate_up + expert * 2 * WIDTH * HIDDEN + columns * HIDDEN
    real = below(columns, 2 * WIDTH)
    total = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, HIDDEN, STEP):
        steps = start + tl.arange(0, STEP)[None, :]
        inside = below(steps, HIDDEN)
        if ENCODING:
            rows = expert * 2 * WIDTH + columns
            weights = decode(gate_up, scales, rows, real, start, HIDDEN, STEP, ENCODING, GROUP)
        else:
            weights = tl.load(matrix_rows + steps, real & inside, other=0.0)
        inputs = tl.load(x + pair // TOP_K * x_stride + steps, inside, other=0.0)
        total += tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), 1)
    channels = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    tl.store(activated + pair * WIDTH + channels, swiglu(total[None, :], limit), channels < WIDTH)


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def _vectors_down(
    activated,
    down,
    scales,
    expert_ids,
    expert_weights,
    live_rows,
    addend,
    addend_stride,
    out,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
):
    """One output of one row, from all of the row's experts."""
    row, column = tl.program_id(0), tl.program_id(1)
    ranks = tl.arange(0, TOP_BLOCK)[:, None]
    pairs = row * TOP_K + tl.minimum(ranks, TOP_K - 1)
    experts, wanted = _find_experts(expert_ids, live_rows, pairs, EXPERTS, TOP_K)
    wanted &= ranks < TOP_K
    shares = 1.0 if expert_weights is None else tl.load(expert_weights + pairs, wanted, other=0.0)
    total = 0.0
    if addend is not None:
        total += tl.load(addend + row * addend_stride + column).to(tl.float32)
    for start in range(0, WIDTH, STEP):
        steps = start + tl.arange(0, STEP)[None, :]
        inside = wanted & below(steps, WIDTH)
        rows = experts * HIDDEN + column
        if ENCODING:
            weights = decode(down, scales, rows, wanted, start, WIDTH, STEP, ENCODING, GROUP)
        else:
            weights = tl.load(down + rows * WIDTH + steps, inside, other=0.0)
        inputs = tl.load(activated + pairs * WIDTH + steps, inside, other=0.0)
        total += tl.sum(weights.to(tl.float32) * inputs.to(tl.float32) * shares)
    tl.store(out + row * HIDDEN + column, total)
