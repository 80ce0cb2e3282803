"""The layout of weights: panels of 16 outputs (see `tile`), four panels to a strip."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from twinserve_kernels.cpu.kernel import Kernel, inlined
from twinserve_kernels.cpu.launcher import Grid, Launcher
from twinserve_kernels.cpu.pointers import (
    Bytes,
    Floats,
    Halves,
    Ints,
    Rows,
    as_floats,
    as_halves,
    float_from_bits,
)
from twinserve_kernels.cpu.simd import LANES

STRIP_PANELS = 4
STRIP_WIDTH = STRIP_PANELS * LANES


class Matrices(NamedTuple):
    """Matrices of one shape, each [outputs, inputs], padded with zeros to whole strips.

    Gated ones alternate a panel of the gate with the same panel of the up projection.
    """

    data: Bytes  # [matrices, strips * STRIP_PANELS, inputs, LANES]
    inputs: int
    outputs: int
    strips: int  # per matrix
    strip_bytes: int
    bf16: bool
    gated: bool


class Mlps(NamedTuple):
    gate_up: Matrices
    down: Matrices


class LatentUp(NamedTuple):
    """One matrix per head."""

    query_to_latent: Matrices
    latent_to_value: Matrices


def new_matrices(launcher: Launcher, count: int, like: Tensor, gated: bool = False) -> Matrices:
    """Room for `count` matrices. fp16 is widened to fp32, which holds it exactly."""
    outputs, inputs = like.shape
    bf16 = like.dtype == torch.bfloat16
    dtype = torch.bfloat16 if bf16 else torch.float32
    strips = -(-outputs // (STRIP_WIDTH // 2 if gated else STRIP_WIDTH))
    data = launcher.zeros_for_weights(count, strips * STRIP_PANELS, inputs, LANES, dtype=dtype)
    strip_bytes = inputs * STRIP_WIDTH * dtype.itemsize
    return Matrices(data, inputs, outputs, strips, strip_bytes, bf16, gated)


def fill_matrix(launcher: Launcher, matrices: Matrices, index: int, *parts: Tensor) -> None:
    """`parts` is one weight, or a gate and its up projection."""
    for offset, weight in enumerate(parts):
        assert weight.shape == (matrices.outputs, matrices.inputs)
        assert not matrices.bf16 or weight.dtype == torch.bfloat16
        panels = matrices.data[index, offset :: len(parts)]
        source = weight.to(panels.dtype).contiguous()
        kernel = pack_bf16 if matrices.bf16 else pack_fp32
        grid = Grid(-(-matrices.outputs // LANES))
        launcher.launch(kernel, grid, source, *weight.shape, panels, panels.stride(0))


def pack_matrices(launcher: Launcher, weights: Sequence[Tensor]) -> Matrices:
    matrices = new_matrices(launcher, len(weights), weights[0])
    for index, weight in enumerate(weights):
        fill_matrix(launcher, matrices, index, weight)
    return matrices


@inlined
def _stored_lane(lane: int, bf16: bool) -> int:
    return lane % (LANES // 2) * 2 + lane // (LANES // 2) if bf16 else lane


@inlined
def _pack_panel(
    panel: int, weight: Floats, outputs: int, inputs: int, target: Floats, bf16: bool
) -> None:
    # In blocks of inputs, so that the lines being filled stay in the nearest cache.
    for start in range(0, inputs, 64):
        for lane in range(min(LANES, outputs - panel * LANES)):
            source = weight + (panel * LANES + lane) * inputs
            column = target + _stored_lane(lane, bf16)
            for k in range(start, min(start + 64, inputs)):
                column[k * LANES] = source[k]


@Kernel
def pack_bf16(
    panel: int, weight: Halves, outputs: int, inputs: int, panels: Halves, stride: int
) -> None:
    _pack_panel(panel, weight, outputs, inputs, panels + panel * stride, True)


@Kernel
def pack_fp32(
    panel: int, weight: Floats, outputs: int, inputs: int, panels: Floats, stride: int
) -> None:
    _pack_panel(panel, weight, outputs, inputs, panels + panel * stride, False)


@Kernel
def embed(row: int, table: Matrices, token_ids: Ints, scale: float, out: Rows) -> None:
    panel, lane = token_ids[row] // LANES, token_ids[row] % LANES
    first = panel * table.inputs * LANES + _stored_lane(lane, table.bf16)
    for k in range(table.inputs):
        index = first + k * LANES
        if table.bf16:
            weight = float_from_bits(as_halves(table.data)[index] << 16)
        else:
            weight = as_floats(table.data)[index]
        out[row][k] = weight * scale
