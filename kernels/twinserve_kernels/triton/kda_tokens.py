"""What KDA does to each token before and after the recurrence, in prefill and decode alike.

`inputs` points at a row of the raw q, k and v, and a `step` counts tokens from that row. Of the
tokens before it, either `in_batch` are in the rows above, or `in_history` went into the conv state
at `history`; the other count is 0. Results are fp32, with a head's channels on the last axis.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid(x):
    # A square of rsqrt takes half the instructions of a division, which guards its range.
    root = tl.rsqrt(1.0 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def _softplus(x):
    """Keeps its relative accuracy far below 0, where log(1 + e) would round a weak decay away."""
    e = tl.exp2(tl.abs(x) * -_LOG2_E)
    # log(1 + e) = 2 atanh(s), and with s <= 1/3 six terms of that series reach fp32's precision.
    s = e / (2.0 + e)
    s2 = s * s
    series = 2.0 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7 + s2 * (2 / 9 + s2 * (2 / 11)))))
    return tl.maximum(x, 0.0) + s * series


@triton.jit
def log2_decay(raw, rate, bias, LOWER_BOUND: tl.constexpr):
    z = raw.to(tl.float32) + bias
    if LOWER_BOUND is None:
        result = _softplus(z) * (rate * -_LOG2_E)
    else:
        result = sigmoid(rate * z) * (LOWER_BOUND * _LOG2_E)
    return result


@triton.jit
def _load_inputs(
    inputs, in_batch, history, in_history, step, column, mask,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    # The compiler drops the first load wherever it can see that the step is not negative.
    places = history + (step + TAPS - 1) * (3 * WIDTH) + column
    saved = tl.load(places, mask & (step < 0) & (step >= -in_history), other=0.0)
    return tl.load(inputs + step * STRIDE + column, mask & (step >= -in_batch), other=saved)


@triton.jit
def convolve(
    inputs, in_batch, history, in_history, weight, step, is_step, column, is_column,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """The SiLU of the causal convolution, and 0 outside the two masks."""
    mask = is_step & is_column
    # Inputs first: spreading a weight over the threads takes a barrier, which no load crosses.
    xs = ()
    for tap in tl.static_range(TAPS):
        x = _load_inputs(
            inputs, in_batch, history, in_history, step + (tap + 1 - TAPS), column, mask,
            STRIDE, WIDTH, TAPS,
        )  # fmt: skip
        xs += (x,)  # type: ignore[assignment]
    total = tl.zeros(mask.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        total += xs[tap] * tl.load(weight + tap * 3 * WIDTH + column, is_column, other=0.0)
    return total * sigmoid(total)


@triton.jit
def save_history(
    inputs, history, in_history, count, column, is_column,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """Advances the conv state by `count` tokens, in the given 1-D columns of each of q, k and v.

    No other program of the launch may read those columns of the state.
    """
    line = tl.arange(0, triton.next_power_of_2(3 * (TAPS - 1)))[:, None]
    age, part = line // 3, line % 3
    columns = part * WIDTH + column[None, :]
    mask = (age < TAPS - 1) & is_column[None, :]
    step = (count - (TAPS - 1) + age).to(tl.int64)
    latest = _load_inputs(inputs, 0, history, in_history, step, columns, mask, STRIDE, WIDTH, TAPS)
    # Old rows move up, so one thread overwrites what another reads.
    tl.debug_barrier()
    tl.store(history + age * (3 * WIDTH) + columns, latest, mask)


@triton.jit
def load_state(cells, key, is_value, start, DIM: tl.constexpr):
    """Zeros at position 0, whatever the slot's last owner left."""
    return tl.load(cells, (key < tl.where(start > 0, DIM, 0)) & is_value, other=0.0)


@triton.jit
def unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) + 1e-6)


@triton.jit
def gated_norm(x, gate, weight, DIM: tl.constexpr, EPS: tl.constexpr):
    """`x` was read with a unit query: the query's factor DIM^-0.5 is applied here."""
    x *= DIM**-0.5
    mean_square = tl.sum(x * x, axis=-1, keep_dims=True) * (1 / DIM)
    return x * tl.rsqrt(mean_square + EPS) * weight * sigmoid(gate.to(tl.float32))
