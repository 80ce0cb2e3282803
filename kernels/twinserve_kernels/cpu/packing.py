"""The layout of weights: panels of 16 outputs (see `tile`), four panels to a strip."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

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
from twinserve_kernels.cpu.simd import LANES, float_from_fp16
from twinserve_kernels.cpu.tile import BF16, FP16, FP32

STRIP_PANELS = 4
STRIP_WIDTH = STRIP_PANELS * LANES

_STORAGE = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}


class Matrices(NamedTuple):
    """Matrices of one shape, each [outputs, inputs], padded with zeros to whole strips.

    Gated ones alternate a panel of the gate with the same panel of the up projection.
    """

    data: Bytes  # [matrices, strips * STRIP_PANELS, inputs, LANES]
    inputs: int
    outputs: int
    strips: int  # per matrix
    strip_bytes: int
    storage: int
    gated: bool
    bias: Floats = None  # [matrices * strips * STRIP_PANELS, LANES]


class Mlps(NamedTuple):
    gate_up: Matrices
    down: Matrices


class LatentUp(NamedTuple):
    """One matrix per head."""

    query_to_latent: Matrices
    latent_to_value: Matrices


def new_matrices(launcher: Launcher, count: int, like: Tensor, gated: bool = False) -> Matrices:
    """Room for `count` matrices, of the shape and dtype of `like`."""
    (outputs, inputs), dtype = like.shape, like.dtype
    strips = -(-outputs // (STRIP_WIDTH // 2 if gated else STRIP_WIDTH))
    data = launcher.zeros_for_weights(count, strips * STRIP_PANELS, inputs, LANES, dtype=dtype)
    strip_bytes = inputs * STRIP_WIDTH * dtype.itemsize
    return Matrices(data, inputs, outputs, strips, strip_bytes, _STORAGE[dtype], gated)


def fill_matrix(launcher: Launcher, matrices: Matrices, index: int, *parts: Tensor) -> None:
    """`parts` is one weight, or a gate and its up projection."""
    for offset, weight in enumerate(parts):
        assert weight.shape == (matrices.outputs, matrices.inputs)
        assert matrices.data.dtype in (weight.dtype, torch.float32)
        panels = matrices.data[index, offset :: len(parts)]
        source = weight.to(panels.dtype).contiguous()
        kernel = pack_floats if matrices.storage == FP32 else pack_halves
        grid = Grid(-(-matrices.outputs // LANES))
        target = panels, panels.stride(0), matrices.storage
        launcher.launch(kernel, grid, source, *weight.shape, *target)


def with_bias(launcher: Launcher, matrix: Matrices, *parts: Tensor) -> Matrices:
    """`parts` is the bias of one matrix, or those of a gate and its up projection."""
    bias = launcher.zeros_for_weights(matrix.strips * STRIP_PANELS, LANES, dtype=torch.float32)
    for offset, part in enumerate(parts):
        panels = bias[offset :: len(parts)]
        panels.copy_(pad(part, (0, panels.numel() - len(part))).view(panels.shape))
    return matrix._replace(bias=bias)


def pack_matrices(launcher: Launcher, weights: Sequence[Tensor]) -> Matrices:
    matrices = new_matrices(launcher, len(weights), weights[0])
    for index, weight in enumerate(weights):
        fill_matrix(launcher, matrices, index, weight)
    return matrices


@inlined
def _stored_lane(lane: int, storage: int) -> int:
    return lane % (LANES // 2) * 2 + lane // (LANES // 2) if storage == BF16 else lane


@inlined
def _pack_panel(
    panel: int, weight: Floats, outputs: int, inputs: int, target: Floats, storage: int
) -> None:
    # In blocks of inputs, so that the lines being filled stay in the nearest cache.
    for start in range(0, inputs, 64):
        for lane in range(min(LANES, outputs - panel * LANES)):
            source = weight + (panel * LANES + lane) * inputs
            column = target + _stored_lane(lane, storage)
            for k in range(start, min(start + 64, inputs)):
                column[k * LANES] = source[k]


@Kernel
def pack_halves(
    panel: int, weight: Halves, outputs: int, inputs: int, panels: Halves, stride: int, storage: int
) -> None:
    _pack_panel(panel, weight, outputs, inputs, panels + panel * stride, storage)


@Kernel
def pack_floats(
    panel: int, weight: Floats, outputs: int, inputs: int, panels: Floats, stride: int, storage: int
) -> None:
    _pack_panel(panel, weight, outputs, inputs, panels + panel * stride, storage)


@Kernel
def embed(row: int, table: Matrices, token_ids: Ints, scale: float, out: Rows) -> None:
    panel, lane = token_ids[row] // LANES, token_ids[row] % LANES
    first = panel * table.inputs * LANES + _stored_lane(lane, table.storage)
    for k in range(table.inputs):
        index = first + k * LANES
        if table.storage == BF16:
            weight = float_from_bits(as_halves(table.data)[index] << 16)
        elif table.storage == FP16:
            weight = float_from_fp16(as_halves(table.data)[index])
        else:
            weight = as_floats(table.data)[index]
        out[row][k] = weight * scale
