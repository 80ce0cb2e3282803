"""The router: its logits in one launch, and each row's choice of experts in another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.parameters import RouterParameters
from twinserve_kernels.triton.blocks import multiply_tile
from twinserve_kernels.triton.dense import multiply_unrounded
from twinserve_kernels.triton.launcher import Launcher
from twinserve_kernels.triton.ranking import LOWEST_KEY, from_key, take_best, to_key

# Up to this many rows, the product has too few outputs to fill a GPU. Each sum is then split
# among programs, and the kernel that chooses adds up the parts.
_MOST_SPLIT_ROWS = 256
_MOST_PARTS = 8
_TILE_ROWS, _TILE_COLUMNS, _TILE_STEP = 16, 32, 64


def route(
    launch: Launcher, x: Tensor, matrix: Tensor, router: RouterParameters
) -> tuple[Tensor, Tensor]:
    rows, experts = len(x), len(matrix)
    logits = _logit_parts(launch, x, matrix)
    ids = x.new_empty((rows, router.top_k), dtype=torch.int32)
    weights = x.new_empty((rows, router.top_k), dtype=torch.float32)
    groups = router.groups if router.kept_groups < router.groups else 1
    launch(
        _choose_experts,
        (rows,),
        logits,
        router.bias,
        ids,
        weights,
        float(router.scale),
        PARTS=logits.shape[1],
        GROUPS=groups,
        GROUP_SIZE=experts // groups,
        KEPT_GROUPS=router.kept_groups,
        TOP_K=router.top_k,
        NORMALIZE=router.normalize,
        GROUPS_BLOCK=triton.next_power_of_2(groups),
        SIZE_BLOCK=triton.next_power_of_2(experts // groups),
        TOP_BLOCK=triton.next_power_of_2(router.top_k),
        num_warps=1,  # A long chain of reductions, none of which then needs a barrier.
    )
    return ids, weights


def _logit_parts(launch: Launcher, x: Tensor, matrix: Tensor) -> Tensor:
    """fp32 [rows, parts, experts], whose sum over parts is the logits."""
    rows, (experts, hidden) = len(x), matrix.shape
    if rows > _MOST_SPLIT_ROWS:
        logits = x.new_empty((rows, experts), dtype=torch.float32)
        return multiply_unrounded(x, matrix, logits).unsqueeze(1)
    span = triton.cdiv(hidden, _MOST_PARTS * _TILE_STEP) * _TILE_STEP
    parts = triton.cdiv(hidden, span)
    logits = x.new_empty((rows, parts, experts), dtype=torch.float32)
    launch(
        _router_logits,
        (triton.cdiv(experts, _TILE_COLUMNS), parts, triton.cdiv(rows, _TILE_ROWS)),
        x,
        x.stride(0),
        matrix,
        logits,
        rows,
        EXPERTS=experts,
        HIDDEN=hidden,
        SPAN=span,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
        STEP=_TILE_STEP,
        num_stages=2 if launch.gpu.is_amd else 5,
    )
    return logits


@triton.jit(do_not_specialize=["row_count"])
def _router_logits(
    x,
    x_stride,
    matrix,
    logits,
    row_count,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    experts = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.program_id(1)
    rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    live = rows < row_count
    total = multiply_tile(
        x + rows * x_stride, live, matrix, experts, part * SPAN, EXPERTS, HIDDEN, SPAN, STEP
    )
    cells = (rows[:, None] * tl.num_programs(1) + part) * EXPERTS + experts[None, :]
    tl.store(logits + cells, total, live[:, None] & (experts[None, :] < EXPERTS))


@triton.jit
def _choose_experts(
    logit_parts,
    bias,
    ids,
    weights,
    scale,
    PARTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
):
    """One row. The ids are real and distinct whatever the logits hold."""
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    row = tl.program_id(0).to(tl.int64)
    cells = tl.arange(0, GROUPS_BLOCK * SIZE_BLOCK)
    real = (cells // SIZE_BLOCK < GROUPS) & (cells % SIZE_BLOCK < GROUP_SIZE)
    experts = tl.where(real, cells // SIZE_BLOCK * GROUP_SIZE + cells % SIZE_BLOCK, EXPERTS)

    logits = tl.zeros(cells.shape, tl.float32)
    for part in tl.static_range(PARTS):
        logits += tl.load(logit_parts + (row * PARTS + part) * EXPERTS + experts, real, other=0.0)
    if bias is None:
        logits = tl.where(real, logits, -float("inf"))
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
        keys = to_key(scores)
    else:
        scores = tl.sigmoid(logits)
        keys = to_key(scores + tl.load(bias + experts, real, other=0.0))
    keys = tl.where(real, keys, LOWEST_KEY)
    if GROUPS > 1:
        grouped = _keep_groups(tl.reshape(keys, (GROUPS_BLOCK, SIZE_BLOCK)), GROUPS, KEPT_GROUPS)
        keys = tl.reshape(grouped, cells.shape)

    ranks = tl.arange(0, TOP_BLOCK)
    chosen = tl.zeros(ranks.shape, tl.int32)
    for rank in tl.static_range(TOP_K):
        _, expert, keys = take_best(keys, experts)
        chosen = tl.where(ranks == rank, expert, chosen)
    chosen_cells = chosen // GROUP_SIZE * SIZE_BLOCK + chosen % GROUP_SIZE
    shares = tl.where(ranks < TOP_K, tl.gather(scores, chosen_cells, 0), 0.0)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(ids + row * TOP_K + ranks, chosen, ranks < TOP_K)
    tl.store(weights + row * TOP_K + ranks, shares * scale, ranks < TOP_K)


@triton.jit
def _keep_groups(keys, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr):
    """`keys` [group, member], without the groups whose two best are not among the best."""
    groups, members = tl.arange(0, keys.shape[0]), tl.arange(0, keys.shape[1])[None, :]
    first = tl.max(keys, 1)
    first_member = tl.min(tl.where(keys == first[:, None], members, keys.shape[1]), 1)
    second = tl.max(tl.where(members == first_member[:, None], LOWEST_KEY, keys), 1)
    merit = from_key(first) + tl.where(second == LOWEST_KEY, 0.0, from_key(second))
    merit = tl.where(groups < GROUPS, to_key(merit), LOWEST_KEY)
    ahead = (merit[None, :] > merit[:, None]) | (
        (merit[None, :] == merit[:, None]) & (groups[None, :] < groups[:, None])
    )
    return tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < KEPT_GROUPS, keys, LOWEST_KEY)
