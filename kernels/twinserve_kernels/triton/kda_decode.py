"""One KDA token per sequence, in one launch that reads and writes each state once."""

import triton
import triton.language as tl

from twinserve_kernels.triton.kda_tokens import (
    convolve,
    gated_norm,
    load_state,
    log2_decay,
    save_history,
    sigmoid,
    unit_length,
)


@triton.jit
def kda_step(
    qkv, decay, beta, gate, out, conv_weight, decay_rate, decay_bias, norm_weight,
    conv_state, recurrent_state, row_slots, positions, live_rows,
    QKV_STRIDE: tl.constexpr, DECAY_STRIDE: tl.constexpr, BETA_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    TAPS: tl.constexpr, LOWER_BOUND: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """A program holds one head of one row, its whole state in registers."""
    WIDTH: tl.constexpr = HEADS * DIM
    row, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    slot = tl.load(row_slots + row).to(tl.int64)
    start = tl.load(positions + row)
    if row >= tl.load(live_rows):
        return

    channel = tl.arange(0, BLOCK)
    is_channel = channel < DIM
    column = head * DIM + channel
    inputs = qkv + row * QKV_STRIDE
    history = conv_state + slot * ((TAPS - 1) * 3 * WIDTH)
    step = tl.zeros([1], tl.int32)

    # Every load comes before the first reduction, whose barrier would keep them from overlapping.
    cells = recurrent_state + (slot * HEADS + head) * (DIM * DIM)
    cells += channel[:, None] * DIM + channel[None, :]
    state = load_state(cells, channel[:, None], is_channel[None, :], start, DIM)
    q = convolve(
        inputs, 0, history, start, conv_weight, step, True, column, is_channel,
        QKV_STRIDE, WIDTH, TAPS,
    )  # fmt: skip
    k = convolve(
        inputs, 0, history, start, conv_weight, step, True, WIDTH + column, is_channel,
        QKV_STRIDE, WIDTH, TAPS,
    )  # fmt: skip
    v = convolve(
        inputs, 0, history, start, conv_weight, step, True, 2 * WIDTH + column, is_channel,
        QKV_STRIDE, WIDTH, TAPS,
    )  # fmt: skip
    g = log2_decay(
        tl.load(decay + row * DECAY_STRIDE + column, is_channel, other=0.0),
        tl.load(decay_rate + head),
        tl.load(decay_bias + column, is_channel, other=0.0),
        LOWER_BOUND,
    )
    strength = sigmoid(tl.load(beta + row * BETA_STRIDE + head).to(tl.float32))
    raw_gate = tl.load(gate + row * GATE_STRIDE + column, is_channel, other=0.0)
    weight = tl.load(norm_weight + channel, is_channel, other=0.0)
    save_history(inputs, history, start, 1, column, is_channel, QKV_STRIDE, WIDTH, TAPS)

    k = unit_length(k)[:, None]
    state *= tl.exp2(g)[:, None]
    state += k * (strength * (v - tl.sum(k * state, axis=0)))[None, :]
    tl.store(cells, state, is_channel[:, None] & is_channel[None, :])
    read = tl.sum(unit_length(q)[:, None] * state, axis=0)
    tl.store(out + row * WIDTH + column, gated_norm(read, raw_gate, weight, DIM, EPS), is_channel)
