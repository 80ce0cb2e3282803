"""The online-softmax loop that every attention kernel runs, and the operands that it takes.

A score is `query . key + rope_query . rope_key`; only MLA has the second term. Logarithms and
exponentials are in base 2. A result over some of the keys is its normalised output and the log
of its sum of weights, which is all that continuing or merging it needs.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.triton.kv_cache import PAGE, cache_line, narrow, widen


@dataclass(frozen=True, slots=True)
class Queries:
    main: Tensor  # [T, heads, key_dim], with any row and head strides
    rope: Tensor | None  # [T, heads, rope_dim], contiguous
    gate: Tensor | None  # [T, heads]; its sigmoid multiplies the output
    scale: float

    @property
    def rope_dim(self) -> int:
        return 0 if self.rope is None else self.rope.shape[2]

    @property
    def gate_stride(self) -> int:
        return 0 if self.gate is None else self.gate.stride(0)

    def arguments(self) -> tuple[Any, ...]:
        """What an attention kernel's parameters begin with."""
        return self.main, self.main.stride(0), self.rope, self.scale * math.log2(math.e)

    def constants(self) -> dict[str, int]:
        _, heads, key_dim = self.main.shape
        return {
            "HEADS": heads,
            "QUERY_HEAD_STRIDE": self.main.stride(1),
            "KEY_DIM": key_dim,
            "ROPE_DIM": self.rope_dim,
        }


@triton.constexpr_function
def padded(width):
    """The narrowest block that holds `width` channels and that `tl.dot` takes."""
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def load_vectors(starts, live, WIDTH: tl.constexpr):
    """[len(starts), padded(WIDTH)], with zeros in the padding and in rows that are not live."""
    channel = tl.arange(0, padded(WIDTH))[None, :]
    return widen(tl.load(starts[:, None] + channel, live[:, None] & (channel < WIDTH), other=0.0))


@triton.jit
def store_vectors(starts, vectors, live, WIDTH: tl.constexpr):
    channel = tl.arange(0, padded(WIDTH))[None, :]
    if starts.dtype.element_ty == tl.uint8:
        vectors = narrow(vectors)
    tl.store(starts[:, None] + channel, vectors, live[:, None] & (channel < WIDTH))


@triton.jit
def attend(
    query, rope_query, positions, scale, output, log_sum,
    keys, rope_keys, pages, first, unmasked_end, end,
    KEY_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KV_HEADS: tl.constexpr, KEY_STRIDE: tl.constexpr, ROPE_STRIDE: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr, BLOCK_KEYS: tl.constexpr, STAGES: tl.constexpr,
    selected, SELECTED_SIZE: tl.constexpr,
):  # fmt: skip
    """Continues (`output`, `log_sum`) over keys `first` to `end`; a fresh start is (0, -inf).

    A query sees the keys up to its position, and on a fresh start must see key `first`. All see
    the whole blocks before `unmasked_end`, if given, which therefore skip the masks.

    Key n is line n of `keys`, or with `pages` the cache line of token n. Its value follows it.
    With `selected`, a row of `Selection.groups`, token n is the n-th of that selection.
    """
    peak = log_sum
    total = tl.full(peak.shape, 1.0, tl.float32)
    for masked in tl.static_range(1 if unmasked_end is None else 0, 2):
        stop = end if masked else unmasked_end
        for block in tl.range(first, stop, BLOCK_KEYS, num_stages=STAGES):
            token = block + tl.arange(0, BLOCK_KEYS)
            # Lines past `end` may hold NaN, which a weight of zero would not remove.
            live = token < end if masked else tl.full([BLOCK_KEYS], True, tl.int1)
            line = token
            if selected is not None:
                group = tl.load(selected + token // SELECTED_SIZE, live, other=0)
                line = group * SELECTED_SIZE + token % SELECTED_SIZE
            if pages is not None:
                line = cache_line(tl.load(pages + line // PAGE, live, other=0), line, KV_HEADS)

            key = load_vectors(keys + line * KEY_STRIDE, live, KEY_DIM).to(query.dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if ROPE_DIM > 0:
                rope_key = load_vectors(rope_keys + line * ROPE_STRIDE, live, ROPE_DIM)
                rope_key = rope_key.to(query.dtype)
                scores = tl.dot(rope_query, tl.trans(rope_key), scores, input_precision="ieee")
            if masked:
                visible = token[None, :] <= tl.minimum(positions, end - 1)[:, None]
                scores = tl.where(visible, scores, -float("inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_peak[:, None])
            shrink = tl.exp2(peak - new_peak)
            total = total * shrink + tl.sum(weights, 1)
            peak = new_peak

            value = key
            if not KEYS_ARE_VALUES:
                value = load_vectors(keys + line * KEY_STRIDE + KEY_DIM, live, VALUE_DIM)
                value = value.to(query.dtype)
            output *= shrink[:, None]
            output = tl.dot(weights.to(value.dtype), value, output, input_precision="ieee")
        first = stop
    return output * (1 / total)[:, None], peak + tl.log2(total)
