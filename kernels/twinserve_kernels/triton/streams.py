"""Residual streams: a row is STREAMS vectors of WIDTH channels, end to end."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.parameters import STREAMS, Norm, StreamParameters
from twinserve_kernels.triton.launcher import Launcher

_COUNT = tl.constexpr(STREAMS)
_MIXING = tl.constexpr((1 + STREAMS) * STREAMS)
_WRITE_BLOCK = 1024


def write_streams(
    launch: Launcher, streams: Tensor | None, mixing: Tensor | None, update: Tensor
) -> Tensor:
    rows, width = update.shape
    out = update.new_empty((rows, STREAMS * width))
    block = min(triton.next_power_of_2(width), _WRITE_BLOCK)
    arguments = streams, mixing, update, update.stride(0), out
    launch(_write_streams, (rows, triton.cdiv(width, block)), *arguments, WIDTH=width, BLOCK=block)
    return out


def read_streams(
    launch: Launcher,
    streams: Tensor,
    projected: Tensor | None,
    layer: StreamParameters | None,
    norm: Norm,
) -> tuple[Tensor, Tensor]:
    """`projected` is of the streams as they are, not normalised."""
    rows, width = len(streams), streams.shape[1] // STREAMS
    outs = (
        streams.new_empty((rows, width)),
        streams.new_empty((rows, _MIXING.value), dtype=torch.float32),
    )
    gates = (layer.scale, layer.base, layer.eps, layer.rounds) if layer else (None, None, 0.0, 0)
    launch(
        _read_streams,
        (rows,),
        *(streams, projected, *gates, norm.weight, float(norm.eps), *outs),
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        num_warps=8,
    )
    return outs


@triton.jit(do_not_specialize_on_alignment=["mixing"])
def _write_streams(
    streams, mixing, update, update_stride, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, _COUNT)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    total = tl.load(update + row * update_stride + column, inside).to(tl.float32)
    if streams is not None:
        shares = mixing + row * _MIXING + stream
        total = total * tl.load(shares)
        for source in tl.static_range(_COUNT):
            values = tl.load(streams + (row * _COUNT + source) * WIDTH + column, inside)
            total += values.to(tl.float32) * tl.load(shares + (1 + source) * _COUNT)
    total = tl.broadcast_to(total, (_COUNT, BLOCK))
    tl.store(out + (row * _COUNT + stream) * WIDTH + column, total, inside)


@triton.jit
def _read_streams(
    streams, projected, scale, base, eps, rounds, weight, norm_eps, out, mixing,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, stream, column = tl.program_id(0).to(tl.int64), tl.arange(0, _COUNT), tl.arange(0, BLOCK)
    inside = column < WIDTH
    starts = streams + (row * _COUNT + stream) * WIDTH
    values = tl.load(starts[:, None] + column[None, :], inside[None, :], other=0.0).to(tl.float32)
    if projected is None:
        pre = tl.full([_COUNT], 1 / _COUNT, tl.float32)
    else:
        gain = tl.rsqrt(tl.sum(tl.sum(values * values, 1)) / (_COUNT * WIDTH) + norm_eps)
        projected += row * (_COUNT + _MIXING)
        pre = tl.sigmoid(_logits(projected, gain, scale, base, stream)) + eps
        post = 2 * tl.sigmoid(_logits(projected, gain, scale, base, _COUNT + stream))
        cell = _COUNT + stream[:, None] * _COUNT + stream[None, :]
        comb = _logits(projected, gain, scale, base, _COUNT + cell)
        comb = tl.exp(comb - tl.max(comb, 1, keep_dims=True))
        comb = comb / tl.sum(comb, 1, keep_dims=True) + eps
        comb /= tl.sum(comb, 0, keep_dims=True) + eps
        for _ in range(1, rounds):
            comb /= tl.sum(comb, 1, keep_dims=True) + eps
            comb /= tl.sum(comb, 0, keep_dims=True) + eps
        tl.store(mixing + row * _MIXING + stream, post)
        tl.store(mixing + row * _MIXING + cell, comb)
    x = tl.sum(pre[:, None] * values, 0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + norm_eps) * tl.load(weight + column, inside, other=0.0)
    tl.store(out + row * WIDTH + column, x, inside)


@triton.jit
def _logits(projected, gain, scale, base, index):
    return tl.load(projected + index) * gain * tl.load(scale + index) + tl.load(base + index)
