"""Counts the rows that each expert gets, and deals them among its copies."""

import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.triton.launcher import Launcher

_BLOCK = 256


def count_experts(launch: Launcher, ids: Tensor, counts: Tensor, live_rows: Tensor) -> None:
    grid = (triton.cdiv(ids.numel(), _BLOCK),)
    shape = {"EXPERTS": len(counts), "TOP_K": ids.shape[1], "BLOCK": _BLOCK}
    launch(_count_experts, grid, ids, live_rows, counts, **shape)


def pick_copies(launch: Launcher, ids: Tensor, copies: Tensor, live_rows: Tensor) -> Tensor:
    out, grid = ids.new_empty(ids.shape), (triton.cdiv(ids.numel(), _BLOCK),)
    shape = {"EXPERTS": len(copies), "TOP_K": ids.shape[1], "BLOCK": _BLOCK}
    launch(_pick_copies, grid, ids, live_rows, copies, out, STRIDE=copies.stride(0), **shape)
    return out


@triton.jit(do_not_specialize_on_alignment=["ids", "live_rows"])
def _count_experts(
    ids, live_rows, counts, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.load(ids + pairs, pairs < tl.load(live_rows) * TOP_K, other=-1)
    known = (experts >= 0) & (experts < EXPERTS)
    tl.atomic_add(counts + experts, tl.full((BLOCK,), 1, tl.int64), known, sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["ids", "live_rows"])
def _pick_copies(
    ids,
    live_rows,
    copies,
    out,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = pairs < tl.load(live_rows) * TOP_K
    experts = tl.load(ids + pairs, live, other=-1)
    known = (experts >= 0) & (experts < EXPERTS)
    own = copies + experts * STRIDE
    turn = pairs // TOP_K % tl.load(own, known, other=1)
    tl.store(out + pairs, tl.load(own + 1 + turn, known, other=-1), live)
