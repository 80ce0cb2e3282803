"""All-reduce, add and norm in one kernel, over buffers that every rank can address.

One program takes one row. It publishes its part, tells every rank, waits to be told by every rank,
and sums the parts in rank order, so that all ranks get the same bits.

Each row counts its calls in device memory, so a graph replays with no argument changed and no flag
to clear. Calls alternate between two halves of the buffer: a rank returns to a half only after all
ranks have announced the call in between, and so have finished reading that half.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.parameters import Norm
from twinserve_kernels.triton.launcher import Launcher
from twinserve_kernels.triton.norms import _add_norm, _row_constants

# Programs wait for their peers, so all of a launch must be resident at once. Every rank also reads
# every part, which suits only few rows.
MOST_ROWS = 128


@dataclass(frozen=True)
class Peers:
    """Each rank's buffers, as this rank addresses them. They start as zeros."""

    rank: int
    parts: tuple[Tensor, ...]  # [MOST_ROWS, 2, width]
    calls: tuple[Tensor, ...]  # int32 [MOST_ROWS, ranks]: how many each rank has announced


def all_reduce_add_norm(
    launch: Launcher, peers: Peers, residual: Tensor, x: Tensor, scale: float, norm: Norm
) -> Tensor:
    """`add_norm` of the sum of all ranks' `x`. They make the same calls, each on one stream."""
    assert len(x) <= MOST_ROWS
    out = x.new_empty(x.shape)
    launch(
        _all_reduce_add_norm,
        (len(x),),
        peers.parts,
        peers.calls,
        residual,
        residual.stride(0),
        x,
        x.stride(0),
        float(scale),
        norm.weight,
        float(norm.eps),
        out,
        RANK=peers.rank,
        RANKS=len(peers.parts),
        **_row_constants(x.shape[1]),
    )
    return out


@triton.jit
def _all_reduce_add_norm(
    parts,
    calls,
    residual,
    residual_stride,
    x,
    x_stride,
    scale,
    weight,
    eps,
    out,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    announced = calls[RANK] + row * RANKS
    earlier_calls = tl.load(announced + RANK)
    cells = (row * 2 + (earlier_calls & 1)) * WIDTH + columns
    tl.store(parts[RANK] + cells, tl.load(x + row * x_stride + columns, inside), inside)

    # One thread does the atomics. The barriers extend their ordering to the other threads.
    tl.debug_barrier()
    for peer in tl.static_range(RANKS):
        tl.atomic_add(calls[peer] + row * RANKS + RANK, 1, sem="release", scope="sys")
    for peer in tl.static_range(RANKS):
        # A peer may already be one call ahead. Equality also survives the count wrapping round.
        while tl.atomic_add(announced + peer, 0, sem="acquire", scope="sys") == earlier_calls:
            pass
    tl.debug_barrier()

    total = tl.zeros((BLOCK,), tl.float32)
    for peer in tl.static_range(RANKS):
        total += tl.load(parts[peer] + cells, inside, other=0.0, volatile=True).to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, inside)
    tl.debug_barrier()
    _add_norm(residual, residual_stride, out, WIDTH, scale, weight, eps, out, WIDTH, BLOCK)
