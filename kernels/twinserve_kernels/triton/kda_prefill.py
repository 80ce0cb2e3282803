"""KDA over packed sequences, a chunk of tokens at a time.

Within a chunk, let D(j, i] be the product of the decays of tokens j + 1 to i, per key channel, and

    L[i, j] = beta_i * sum(k_i * k_j * D(j, i])  for j < i
    M[i, j] = sum(q_i * k_j * D(j, i])           for j <= i

A chunk that starts from state S writes the values U, gives the outputs O, and leaves S':

    U  = U0 + W @ S              U0 = (I + L)^-1 @ (beta * v)
    O  = Q @ S + M @ U           W  = (I + L)^-1 @ (-beta * k * D(start, i])
    S' = D(start, end] * S + K.T @ U
                                 Q  = q * D(start, i]       K = k * D(i, end]

`kda_chunk_terms` finds all that does not depend on S, for every chunk at once. `kda_scan` then
carries S along each sequence with a few products per chunk, and `kda_output_norm` finishes O.
"""

import functools

import numpy as np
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

_LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**_LEVELS.value)

# A token's terms for one head are its rows of these four, each BLOCK wide, then its row of M.
_U0, _W, _Q, _K, _M = (tl.constexpr(place) for place in range(5))
# Places in `token_masks`. The last two each begin a run of one mask per level.
_IDENTITY, _FROM_START, _TO_END, _TO_SEAM = (tl.constexpr(place) for place in range(4))
_NEW_PAIRS = tl.constexpr(_TO_SEAM.value + _LEVELS.value)


@functools.cache
def token_masks() -> np.ndarray:
    """[masks, CHUNK, CHUNK] of 0 and 1. Loading one is far cheaper than computing it."""
    i, j = np.indices((CHUNK.value, CHUNK.value))
    sizes = [2**level for level in range(_LEVELS.value)]
    # The first token of the later one of the two blocks that merge around token i.
    seams = [i - i % (2 * size) + size for size in sizes]
    to_seam = [(j >= seam) != (j > i) for seam in seams]
    new_pairs = [((i ^ j) // size == 1) & (j < i) for size in sizes]
    return np.array([j == i, j <= i, j > i, *to_seam, *new_pairs], np.float16)


def terms_width(block: int) -> int:
    return _M.value * block + CHUNK.value


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _load_mask(masks, index, dtype: tl.constexpr):
    token = tl.arange(0, CHUNK)
    return tl.load(masks + (index * CHUNK + token[:, None]) * CHUNK + token[None, :]).to(dtype)


@triton.jit
def _decay_over(masks, index, g):
    """Row i is the product of the decays of the tokens in row i of a mask.

    The exponent is a sum of terms of one sign, never a difference of running sums. So it cannot be
    positive, and a huge term outside the mask costs it no precision.
    """
    return tl.exp2(_dot(_load_mask(masks, index, g.dtype), g))


@triton.jit
def _token_interactions(q, k, g, strength, masks):
    """(I + L)^-1 and M, built up in diagonal blocks that double in size at each level.

    When two blocks merge, each new pair of tokens has one on either side of the seam, so its decay
    splits there into two factors of at most 1, and all the pairs are one matrix product. The
    inverse grows by block substitution, [[A, 0], [C, B]]^-1 = [[A', 0], [-B' C A', B']], whose
    terms stay near 1 even when all keys are alike, as the powers of L do not.
    """
    dtype: tl.constexpr = k.dtype
    inverse = _load_mask(masks, _IDENTITY, dtype)
    scores = _dot(q, tl.trans(k)).to(dtype) * inverse
    for level in range(_LEVELS):
        new_pairs = _load_mask(masks, _NEW_PAIRS + level, dtype)
        to_seam = _decay_over(masks, _TO_SEAM + level, g).to(dtype)
        keys = k * to_seam
        scores += _dot(q * to_seam, tl.trans(keys)).to(dtype) * new_pairs
        corner = _dot(keys, tl.trans(keys)).to(dtype) * new_pairs * strength
        inverse -= _dot(_dot(inverse, corner).to(dtype), inverse).to(dtype)
    return inverse, scores


@triton.jit
def kda_chunk_terms(
    qkv, decay, beta, conv_weight, decay_rate, decay_bias, conv_state, row_slots, chunks,
    masks, terms, chunk_decays,
    QKV_STRIDE: tl.constexpr, DECAY_STRIDE: tl.constexpr, BETA_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, TAPS: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one chunk."""
    WIDTH: tl.constexpr = HEADS * DIM
    TERMS: tl.constexpr = _M * BLOCK + CHUNK
    dtype: tl.constexpr = terms.dtype.element_ty
    # What derives from unit vectors and decays needs none of bf16's range, and does need the three
    # further bits of fp16 when keys are alike.
    unit: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16

    entry, head = chunks + tl.program_id(0) // HEADS * 4, tl.program_id(0) % HEADS
    row = tl.load(entry).to(tl.int64)
    count = tl.load(entry + 1)
    in_history = tl.load(entry + 2)
    in_batch = tl.load(entry + 3)
    slot = tl.load(row_slots + row, in_history > 0, other=0).to(tl.int64)
    history = conv_state + slot * ((TAPS - 1) * 3 * WIDTH)
    inputs = qkv + row * QKV_STRIDE

    token = tl.arange(0, CHUNK)
    i = token[:, None]
    # Per-channel vectors stay 1-D: as [1, BLOCK], their layout would be imposed on whole tiles.
    channel = tl.arange(0, BLOCK)
    is_token, is_channel = i < count, channel < DIM
    column = head * DIM + channel

    g = log2_decay(
        tl.load(decay + (row + i) * DECAY_STRIDE + column, is_token & is_channel, other=0.0),
        tl.load(decay_rate + head),
        tl.load(decay_bias + column, is_channel, other=0.0),
        LOWER_BOUND,
    )
    # 2^-100 forgets as well as anything less, and the floor keeps g finite in fp16.
    g = tl.where(is_token, tl.maximum(g, -100.0), 0.0)
    whole = tl.exp2(tl.sum(g, axis=0))
    tl.store(chunk_decays + tl.program_id(0).to(tl.int64) * BLOCK + channel, whole)
    g = g.to(unit)
    strength = tl.load(beta + (row + token) * BETA_STRIDE + head, token < count, other=0.0)
    strength = sigmoid(strength.to(tl.float32))[:, None]
    v = convolve(
        inputs, in_batch, history, in_history, conv_weight, i, is_token,
        2 * WIDTH + column, is_channel, QKV_STRIDE, WIDTH, TAPS,
    )  # fmt: skip
    v = (v * strength).to(dtype)
    q = convolve(
        inputs, in_batch, history, in_history, conv_weight, i, is_token,
        column, is_channel, QKV_STRIDE, WIDTH, TAPS,
    )  # fmt: skip
    q = unit_length(q).to(unit)
    k = convolve(
        inputs, in_batch, history, in_history, conv_weight, i, is_token,
        WIDTH + column, is_channel, QKV_STRIDE, WIDTH, TAPS,
    )  # fmt: skip
    k = unit_length(k).to(unit)

    strength = strength.to(unit)
    inverse, scores = _token_interactions(q, k, g, strength, masks)

    rows = terms + (row * HEADS + head) * TERMS + i * (HEADS * TERMS)
    tl.store(rows + _M * BLOCK + token, scores.to(dtype), is_token)
    to_end = _decay_over(masks, _TO_END, g)
    tl.store(rows + _K * BLOCK + channel, (k * to_end).to(dtype), is_token)
    from_start = _decay_over(masks, _FROM_START, g)
    tl.store(rows + _Q * BLOCK + channel, (q * from_start).to(dtype), is_token)
    w = _dot(inverse, k * from_start.to(unit) * -strength)
    tl.store(rows + _W * BLOCK + channel, w.to(dtype), is_token)

    rounded = inverse.to(dtype)
    u0 = _dot(rounded, v)
    if dtype != unit:
        # When keys are alike, the inverse's rounding errors add up along the chunk.
        u0 = _dot((inverse - rounded.to(unit)).to(dtype), v, u0)
    tl.store(rows + _U0 * BLOCK + channel, u0.to(dtype), is_token)


@triton.jit
def kda_scan(
    terms, chunk_decays, sequences, row_slots, qkv, conv_state, recurrent_state, out,
    QKV_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    TAPS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program takes VALUES value channels of one head of one sequence, and advances both states.

    It works on the transposes of S, U and O. That makes whatever depends on the previous chunk the
    left operand of each product, which stays in registers, and whatever does not the right one,
    which is fetched ahead into shared memory.
    """
    WIDTH: tl.constexpr = HEADS * DIM
    TERMS: tl.constexpr = _M * BLOCK + CHUNK
    PARTS: tl.constexpr = BLOCK // VALUES
    dtype: tl.constexpr = terms.dtype.element_ty

    entry = sequences + tl.program_id(0) // (HEADS * PARTS) * 4
    head, part = tl.program_id(0) // PARTS % HEADS, tl.program_id(0) % PARTS
    row = tl.load(entry).to(tl.int64)
    count = tl.load(entry + 1)
    start = tl.load(entry + 2)
    first_chunk = tl.load(entry + 3).to(tl.int64)
    slot = tl.load(row_slots + row).to(tl.int64)

    token, key = tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    value = part * VALUES + tl.arange(0, VALUES)
    is_value = value < DIM
    cells = recurrent_state + (slot * HEADS + head) * (DIM * DIM)
    cells += key[None, :] * DIM + value[:, None]
    state = load_state(cells, key[None, :], is_value[:, None], start, DIM)
    save_history(
        qkv + row * QKV_STRIDE, conv_state + slot * ((TAPS - 1) * 3 * WIDTH), start, count,
        head * DIM + value, is_value, QKV_STRIDE, WIDTH, TAPS,
    )  # fmt: skip

    # As the operand of a product, U0 is fetched ahead and transposed like the other terms.
    identity = tl.where(value[:, None] == value[None, :], 1.0, 0.0).to(dtype)
    for chunk in tl.range(0, tl.cdiv(count, CHUNK), num_stages=STAGES):
        first_row = row + chunk * CHUNK
        is_token = (token < count - chunk * CHUNK)[:, None]
        rows = terms + (first_row * HEADS + head) * TERMS + token[:, None] * (HEADS * TERMS)
        u0 = tl.load(rows + _U0 * BLOCK + value[None, :], is_token, other=0.0)
        w = tl.load(rows + _W * BLOCK + key[None, :], is_token, other=0.0)
        q = tl.load(rows + _Q * BLOCK + key[None, :], is_token, other=0.0)
        k = tl.load(rows + _K * BLOCK + key[None, :], is_token, other=0.0)
        m = tl.load(rows + _M * BLOCK + token[None, :], is_token, other=0.0)
        whole = tl.load(chunk_decays + ((first_chunk + chunk) * HEADS + head) * BLOCK + key)

        rounded = state.to(dtype)
        u = _dot(rounded, tl.trans(w), _dot(identity, tl.trans(u0))).to(dtype)
        read = _dot(u, tl.trans(m), _dot(rounded, tl.trans(q)))
        state = _dot(u, k, state * whole[None, :])
        places = out + first_row * WIDTH + head * DIM + (token[:, None] * WIDTH + value[None, :])
        tl.store(places, tl.trans(read.to(dtype)), is_token & is_value[None, :])
    tl.store(cells, state, is_value[:, None] & (key < DIM)[None, :])


@triton.jit(do_not_specialize=["row_count"])
def kda_output_norm(
    out, gate, norm_weight, row_count,
    GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    EPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """In place. A program takes one head of ROWS rows."""
    row = (tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    column = tl.program_id(0) % HEADS * DIM + channel
    mask = (row < row_count) & (channel < DIM)
    places = out + row * (HEADS * DIM) + column
    read = tl.load(places, mask, other=0.0).to(tl.float32)
    raw_gate = tl.load(gate + row * GATE_STRIDE + column, mask, other=0.0)
    weight = tl.load(norm_weight + channel, channel < DIM, other=0.0)
    tl.store(places, gated_norm(read, raw_gate, weight, DIM, EPS), mask)
