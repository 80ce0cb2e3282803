"""Kimi delta attention, token by token, so that chunk boundaries change nothing."""

import math
from typing import NamedTuple

from twinserve_kernels.cpu.activations import exp, sigmoid, silu, softplus
from twinserve_kernels.cpu.kernel import Kernel, compiled
from twinserve_kernels.cpu.norms import Norm, normalize, sum_of_squares
from twinserve_kernels.cpu.pointers import Floats, Ints, Rows, clear, prefetch, stack_floats
from twinserve_kernels.cpu.simd import LANES, fma, load_part, splat, store_part


class Kda(NamedTuple):
    heads: int
    head_dim: int
    conv_weight: Rows
    decay_rate: Floats
    decay_bias: Floats
    lower_bound: float
    output_norm: Norm


class Sequences(NamedTuple):
    positions: Ints
    row_slots: Ints
    row_starts: Ints


@compiled
def _convolve(
    x: Floats, weight: Rows, taps: int, history: Floats, stride: int, width: int, out: Floats
) -> None:
    """Also pushes `x` onto `history`, whose `taps - 1` rows are `stride` apart."""
    for i in range(0, width, LANES):
        total = splat(0.0)
        for tap in range(taps):
            value = load_part(history + tap * stride if tap < taps - 1 else x, i, width)
            total = fma(value, load_part(weight[tap], i, width), total)
            if tap > 0:
                store_part(history + (tap - 1) * stride, i, width, value)
        store_part(out, i, width, silu(total))


@compiled
def _scale_to_length(x: Floats, width: int, length: float) -> None:
    scale = length / math.sqrt(sum_of_squares(x, width) + 1e-6)
    for i in range(0, width, LANES):
        store_part(x, i, width, load_part(x, i, width) * scale)


@compiled
def _retention(decay: Floats, head: int, layer: Kda, bounded: bool, out: Floats) -> None:
    """The share of the state that each key channel keeps."""
    width, rate = layer.head_dim, layer.decay_rate[head]
    for i in range(0, width, LANES):
        z = load_part(decay, i, width) + load_part(layer.decay_bias + head * width, i, width)
        log_decay = layer.lower_bound * sigmoid(rate * z) if bounded else -rate * softplus(z)
        store_part(out, i, width, exp(log_decay))


@compiled
def _delta_rule(
    state: Floats, qkv: Floats, retention: Floats, beta: float, width: int, out: Floats
) -> None:
    query, key, value = qkv, qkv + width, qkv + 2 * width
    strength = sigmoid(splat(beta))
    for i in range(0, width, LANES):
        predicted, result = splat(0.0), splat(0.0)
        for k in range(width):
            kept = load_part(state + k * width, i, width) * retention[k]
            predicted = fma(kept, key[k], predicted)
        correction = (load_part(value, i, width) - predicted) * strength
        for k in range(width):
            kept = load_part(state + k * width, i, width) * retention[k]
            updated = fma(correction, key[k], kept)
            store_part(state + k * width, i, width, updated)
            result = fma(updated, query[k], result)
        store_part(out, i, width, result)


@Kernel
def kda(
    task: int,
    qkv: Rows,
    decay: Rows,
    beta: Rows,
    gate: Rows,
    layer: Kda,
    taps: int,
    bounded: bool,
    conv_state: Rows,
    recurrent_state: Rows,
    batch: Sequences,
    out: Rows,
) -> None:
    """A task is one head of one sequence."""
    sequence, head = divmod(task, layer.heads)
    first, end = batch.row_starts[sequence], batch.row_starts[sequence + 1]
    if first >= end:
        return
    width, all_heads = layer.head_dim, layer.heads * layer.head_dim
    offset, slot = head * width, batch.row_slots[first]
    history, state = conv_state[slot] + offset, recurrent_state[slot] + offset * width
    if batch.positions[first] == 0:
        clear(state, width * width)
        for part in range(3 * (taps - 1)):
            clear(history + part * all_heads, width)
    # The delta rule walks the state by columns, which memory serves more slowly than rows.
    for i in range(0, width * width, LANES):
        prefetch(state + i)

    convolved, retention = stack_floats(3 * width), stack_floats(width)
    for row in range(first, end):
        for part in range(3):
            shift = part * all_heads
            x, weight = qkv[row] + offset + shift, layer.conv_weight + offset + shift
            target = convolved + part * width
            _convolve(x, weight, taps, history + shift, 3 * all_heads, width, target)
        _scale_to_length(convolved, width, 1 / math.sqrt(width))
        _scale_to_length(convolved + width, width, 1.0)
        _retention(decay[row] + offset, head, layer, bounded, retention)
        result = out[row] + offset
        _delta_rule(state, convolved, retention, beta[row][head], width, result)
        normalize(result, width, layer.output_norm, result)
        for i in range(0, width, LANES):
            opening = sigmoid(load_part(gate[row] + offset, i, width))
            store_part(result, i, width, load_part(result, i, width) * opening)
