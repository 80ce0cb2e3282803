"""Residual streams: a row is STREAMS vectors of `width` channels, end to end."""

import math
from typing import NamedTuple

from numba import float64

from twinserve_kernels.cpu.activations import exp, sigmoid
from twinserve_kernels.cpu.kernel import Kernel, compiled
from twinserve_kernels.cpu.norms import Norm, add_scaled, normalize, sum_of_squares
from twinserve_kernels.cpu.pointers import Floats, Rows, clear, copy, is_null, stack_floats
from twinserve_kernels.cpu.simd import load_part, store_part
from twinserve_kernels.parameters import STREAMS

_GATES = (2 + STREAMS) * STREAMS


class Connection(NamedTuple):
    scale: Floats
    base: Floats
    eps: float
    rounds: int


@compiled
def _divide_by_sums(comb: Floats, between: int, along: int, eps: float) -> None:
    """Of rows or of columns, as the two strides say."""
    for line in range(STREAMS):
        values, total = comb + line * between, eps
        for i in range(STREAMS):
            total += values[i * along]
        for i in range(STREAMS):
            values[i * along] /= total


@compiled
def _activate(gates: Floats, layer: Connection) -> None:
    """Turns logits into pre, post and comb, in place."""
    post, comb = gates + STREAMS, gates + 2 * STREAMS
    store_part(gates, 0, STREAMS, sigmoid(load_part(gates, 0, STREAMS)) + layer.eps)
    store_part(post, 0, STREAMS, sigmoid(load_part(post, 0, STREAMS)) * 2.0)
    for line in range(STREAMS):
        values = comb + line * STREAMS
        peak = values[0]
        for i in range(1, STREAMS):
            peak = max(peak, values[i])
        store_part(values, 0, STREAMS, exp(load_part(values, 0, STREAMS) - peak))
    _divide_by_sums(comb, STREAMS, 1, 0.0)
    for i in range(STREAMS * STREAMS):
        comb[i] += layer.eps
    for turn in range(layer.rounds):
        if turn:
            _divide_by_sums(comb, STREAMS, 1, layer.eps)
        _divide_by_sums(comb, 1, STREAMS, layer.eps)


@Kernel
def read_streams(
    row: int,
    streams: Rows,
    width: int,
    projected: Rows,
    layer: Connection,
    norm: Norm,
    out: Rows,
    mixing: Rows,
) -> None:
    """`projected` is of the streams as they are, not normalised. None takes their mean."""
    gates = stack_floats(_GATES)
    if is_null(projected[0]):
        for stream in range(STREAMS):
            gates[stream] = 1 / STREAMS
    else:
        mean_square = sum_of_squares(streams[row], STREAMS * width) / (STREAMS * width)
        inverse_rms = 1 / math.sqrt(mean_square + norm.eps)
        for i in range(_GATES):
            gates[i] = projected[row][i] * inverse_rms * layer.scale[i] + layer.base[i]
        _activate(gates, layer)
        copy(mixing[row], gates + STREAMS, _GATES - STREAMS)
    clear(out[row], width)
    for stream in range(STREAMS):
        add_scaled(out[row], streams[row] + stream * width, float64(gates[stream]), width)
    normalize(out[row], width, norm, out[row])


@Kernel
def write_streams(
    row: int, streams: Rows, mixing: Rows, update: Rows, width: int, out: Rows
) -> None:
    """`streams` and `mixing` may be None."""
    for stream in range(STREAMS):
        target = out[row] + stream * width
        if is_null(streams[0]):
            copy(target, update[row], width)
            continue
        clear(target, width)
        add_scaled(target, update[row], float64(mixing[row][stream]), width)
        for source in range(STREAMS):
            share = float64(mixing[row][(1 + source) * STREAMS + stream])
            add_scaled(target, streams[row] + source * width, share, width)
