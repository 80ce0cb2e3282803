"""Rows of activations as e4m3 codes with an fp32 scale for each group, for sending, and back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.quantized import Encoding
from twinserve_kernels.triton.decoders import decode
from twinserve_kernels.triton.kv_cache import narrow as to_codes
from twinserve_kernels.triton.launcher import Launcher

_BLOCK = 1024


def narrow(launch: Launcher, x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Contiguous uint8 codes and their scales."""
    rows, width = x.shape
    codes = x.new_empty((rows, width), dtype=torch.uint8)
    scales = x.new_empty((rows, triton.cdiv(width, group)), dtype=torch.float32)
    if rows:
        grid, sizes = (rows, triton.cdiv(width, _BLOCK)), {"WIDTH": width, "GROUP": group}
        launch(_narrow, grid, x, x.stride(0), codes, scales, **sizes, BLOCK=_BLOCK)
    return codes, scales


def widen(
    launch: Launcher,
    codes: Tensor,
    scales: Tensor,
    group: int,
    live_rows: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Rows from `live_rows` on are neither read nor written."""
    (rows, width), out = codes.shape, codes.new_empty(codes.shape, dtype=dtype)
    if rows:
        grid, sizes = (rows, triton.cdiv(width, _BLOCK)), {"WIDTH": width, "GROUP": group}
        operands = codes, scales, live_rows, out
        launch(_widen, grid, *operands, **sizes, BLOCK=_BLOCK, ENCODING=Encoding.FP8.value)
    return out


@triton.jit
def _narrow(
    x, x_stride, codes, scales, WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
):
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + row * x_stride + columns, columns < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) * (1 / 448)
    tl.store(codes + row * WIDTH + columns, to_codes(values / scale[:, None]), columns < WIDTH)
    tl.store(scales + row * GROUPS + groups, scale, groups < GROUPS)


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def _widen(
    codes,
    scales,
    live_rows,
    out,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ENCODING: tl.constexpr,
):
    row, start = tl.full((1, 1), tl.program_id(0), tl.int64), tl.program_id(1) * BLOCK
    live = row < tl.load(live_rows)
    values = decode(codes, scales, row, live, start, WIDTH, BLOCK, ENCODING, GROUP)
    columns = start + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row * WIDTH + columns, values, live & (columns < WIDTH))
