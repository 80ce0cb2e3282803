"""The residual stream: where it starts, and the norms that read and update it."""

import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.parameters import Norm
from twinserve_kernels.triton.launcher import Launcher


def embed(launch: Launcher, table: Tensor, scale: float, token_ids: Tensor) -> Tensor:
    rows, width = len(token_ids), table.shape[1]
    out = table.new_empty((rows, width))
    launch(_embed, (rows,), table, token_ids, out, float(scale), **_row_constants(width))
    return out


def add_norm(
    launch: Launcher, x: Tensor, update: Tensor | None, scale: float, norm: Norm
) -> Tensor:
    """The norm of `x`, after `x += scale * update` if there is an update."""
    out = x.new_empty(x.shape)
    launch(
        _add_norm,
        (len(x),),
        x,
        x.stride(0),
        update,
        0 if update is None else update.stride(0),
        float(scale),
        norm.weight,
        float(norm.eps),
        out,
        **_row_constants(x.shape[1]),
    )
    return out


def _row_constants(width: int) -> dict[str, int]:
    # With this few warps, no element is held by two of them, so an update in place cannot race.
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 8)}


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def _embed(table, token_ids, out, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(token_ids + row).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = tl.load(table + token * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values.to(tl.float32) * scale, columns < WIDTH)


@triton.jit
def _add_norm(
    x,
    x_stride,
    update,
    update_stride,
    scale,
    weight,
    eps,
    out,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside)
    values = tl.load(x + row * x_stride + columns, inside, other=0.0)
    if update is not None:
        added = tl.load(update + row * update_stride + columns, inside, other=0.0)
        values = (values.to(tl.float32) + scale * added.to(tl.float32)).to(values.dtype)
        tl.store(x + row * x_stride + columns, values, inside)
    values = values.to(tl.float32)
    normalized = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, normalized * gain, inside)
