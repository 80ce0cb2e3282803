"""Ranking floats through int32 keys of the same order.

Keys can be bisected bit by bit, leave room below -inf, and take one instruction to reduce over a
warp where floats take five rounds of shuffles.
"""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**31))
"""Below the key of every float. It marks what is out of the running."""


@triton.jit
def to_key(x):
    """NaN ranks as -inf, and the two zeros are equal."""
    bits = tl.where(x > -float("inf"), x, -float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, LOWEST_KEY - bits, bits)


@triton.jit
def from_key(key):
    return tl.where(key < 0, LOWEST_KEY - key, key).to(tl.float32, bitcast=True)


@triton.jit
def take_best(keys, ids):
    """The largest key, the lowest id that has it, and `keys` without that one."""
    key = tl.max(keys)
    best = tl.min(tl.where(keys == key, ids, 2**31 - 1))
    return key, best, tl.where(ids == best, LOWEST_KEY, keys)
