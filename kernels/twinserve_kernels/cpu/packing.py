"""The layout of weights: panels of 16 outputs (see `tile`), four panels to a strip."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinserve_kernels.cpu.decoders import BF16, BITS, FP4, FP8, FP16, FP32, INT4, INT8
from twinserve_kernels.cpu.integer_rows import LONGEST_GROUP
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
from twinserve_kernels.quantized import Encoding, Quantized, Weight

STRIP_PANELS = 4
STRIP_WIDTH = STRIP_PANELS * LANES

_STORAGE = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
_CODED_STORAGE = {Encoding.INT8: INT8, Encoding.FP8: FP8, Encoding.INT4: INT4, Encoding.FP4: FP4}


class Matrices(NamedTuple):
    """Matrices of one shape, each [outputs, inputs], padded with zeros to whole strips.

    Gated ones alternate a panel of the gate with the same panel of the up projection.
    """

    data: Bytes  # [matrices, strips * STRIP_PANELS, inputs (or pairs of them), LANES]
    inputs: int
    outputs: int
    strips: int  # per matrix
    strip_bytes: int
    step_bytes: int  # of one input in one panel
    storage: int
    gated: bool
    bias: Floats = None  # [matrices * strips * STRIP_PANELS, LANES]
    # Only quantised matrices have these.
    scales: Bytes = None  # [matrices, strips * STRIP_PANELS, groups, LANES]
    scale_strip_bytes: int = 0
    scale_storage: int = FP32
    group: int = 0


class Mlps(NamedTuple):
    gate_up: Matrices
    down: Matrices


class LatentUp(NamedTuple):
    """One matrix per head."""

    query_to_latent: Matrices
    latent_to_value: Matrices


def new_matrices(launcher: Launcher, count: int, like: Weight, gated: bool = False) -> Matrices:
    """Room for `count` matrices, shaped and stored as `like` is."""
    outputs, inputs = like.shape
    strips = -(-outputs // (STRIP_WIDTH // 2 if gated else STRIP_WIDTH))

    def room(stored: Tensor) -> tuple[Tensor, int]:
        shape = count, strips * STRIP_PANELS, stored.shape[1], LANES
        strip_bytes = stored.shape[1] * STRIP_WIDTH * stored.itemsize
        return launcher.zeros_for_weights(*shape, dtype=stored.dtype), strip_bytes

    def matrices(stored: Tensor, storage: int) -> Matrices:
        (data, strip_bytes), step_bytes = room(stored), LANES * BITS[storage] // 8
        return Matrices(data, inputs, outputs, strips, strip_bytes, step_bytes, storage, gated)

    if isinstance(like, Tensor):
        return matrices(like, _STORAGE[like.dtype])
    scales, strip_bytes = room(like.scales)
    return matrices(_lane_codes(like), _CODED_STORAGE[like.encoding])._replace(
        scales=scales,
        scale_strip_bytes=strip_bytes,
        scale_storage=_STORAGE[scales.dtype],
        group=like.group,
    )


def _lane_codes(weight: Quantized) -> Tensor:
    """An element is what a lane of a panel takes at a time."""
    if weight.encoding is not Encoding.INT8:
        return weight.codes
    assert LANES <= weight.group <= LONGEST_GROUP
    return weight.codes.contiguous().view(torch.int16)


def fill_matrix(launcher: Launcher, matrices: Matrices, index: int, *parts: Weight) -> None:
    """`parts` is one weight, or a gate and its up projection."""
    for offset, weight in enumerate(parts):
        assert weight.shape == (matrices.outputs, matrices.inputs)
        place = index, slice(offset, None, len(parts))
        if isinstance(weight, Quantized):
            _fill_panels(launcher, matrices.data[place], _lane_codes(weight), matrices.storage)
            _fill_panels(launcher, matrices.scales[place], weight.scales, matrices.scale_storage)
        else:
            _fill_panels(launcher, matrices.data[place], weight, matrices.storage)


def _fill_panels(launcher: Launcher, panels: Tensor, stored: Tensor, storage: int) -> None:
    assert panels.dtype in (stored.dtype, torch.float32)
    source = stored.to(panels.dtype).contiguous()
    kernel = {1: pack_bytes, 2: pack_halves, 4: pack_floats}[panels.itemsize]
    grid = Grid(-(-len(source) // LANES))
    launcher.launch(kernel, grid, source, *source.shape, panels, panels.stride(0), storage)


def with_bias(launcher: Launcher, matrix: Matrices, *parts: Tensor) -> Matrices:
    """`parts` is the bias of one matrix, or those of a gate and its up projection."""
    bias = launcher.zeros_for_weights(matrix.strips * STRIP_PANELS, LANES, dtype=torch.float32)
    for offset, part in enumerate(parts):
        panels = bias[offset :: len(parts)]
        panels.copy_(pad(part, (0, panels.numel() - len(part))).view(panels.shape))
    return matrix._replace(bias=bias)


def pack_matrices(launcher: Launcher, weights: Sequence[Weight]) -> Matrices:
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
def pack_bytes(
    panel: int, weight: Bytes, outputs: int, inputs: int, panels: Bytes, stride: int, storage: int
) -> None:
    _pack_panel(panel, weight, outputs, inputs, panels + panel * stride, storage)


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
