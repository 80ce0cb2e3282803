"""Sampling without sorting: the cut-offs of top_k and top_p are found by bisection.

The helpers take rows that are padded to whole vectors, with logits of -inf and weights of 0.
"""

import math
from typing import NamedTuple

from numba import float64

from twinserve_kernels.cpu.activations import LOWEST, exp
from twinserve_kernels.cpu.kernel import Kernel, compiled, inlined
from twinserve_kernels.cpu.pointers import (
    Floats,
    Ints,
    Rows,
    float_from_bits,
    stack_floats,
    stack_ints,
)
from twinserve_kernels.cpu.ranking import find_largest
from twinserve_kernels.cpu.simd import (
    LANES,
    any_lane,
    load,
    load_part,
    max_lanes,
    maximum,
    minimum,
    splat,
    store,
    sum_lanes,
    where,
)
from twinserve_kernels.parameters import MAX_TOP_LOGPROBS

_INFINITY_BITS = 0x7F800000


class Sampling(NamedTuple):
    temperature: Floats
    top_p: Floats
    top_k: Ints
    min_p: Floats
    given_token: Ints
    uniform: Floats
    top_count: Ints
    token_ids: Ints
    logprobs: Floats
    top_token_ids: Ints
    top_logprobs: Rows


@inlined
def _clean(raw: Floats, vocabulary: int, padded: int, logits: Floats) -> float:
    """Copies with NaN as -inf and +inf as the largest float. Returns the peak, which is finite."""
    for i in range(0, padded, LANES):
        store(logits + i, minimum(-LOWEST, maximum(load_part(raw, i, vocabulary), -math.inf)))
    for i in range(vocabulary, padded):
        logits[i] = -math.inf
    peak = splat(LOWEST)
    for i in range(0, padded, LANES):
        peak = maximum(load(logits + i), peak)
    return float64(max_lanes(peak))


@compiled
def _weigh(
    logits: Floats, length: int, peak: float, temperature: float, cutoff: float, weights: Floats
) -> float:
    """Sets the unnormalised probabilities, 0 below `cutoff`, and returns their sum."""
    total = 0.0
    for i in range(0, length, LANES):
        logit = load(logits + i)
        weight = where(logit >= cutoff, exp((logit - peak) / temperature), 0.0)
        store(weights + i, weight)
        total += sum_lanes(weight)
    return total


@inlined
def _nth_float(n: int) -> float:
    """Counts through the floats in order, from 0 at zero."""
    return float64(float_from_bits(n) if n >= 0 else -float_from_bits(-n))


@compiled
def _find_cutoff(logits: Floats, weights: Floats, length: int, peak: float, needed: float) -> float:
    """The largest value for which the logits that reach it weigh at least `needed`."""
    # The vectors with a logit that may still count, which are few after the first passes.
    starts, count = stack_ints(length // LANES), length // LANES
    for n in range(count):
        starts[n] = n * LANES
    low, high = -_INFINITY_BITS, _INFINITY_BITS
    while high - low > 1:
        middle = (low + high) // 2
        cutoff, least, total = _nth_float(middle), _nth_float(low), splat(0.0)
        if cutoff <= peak:
            kept = 0
            for n in range(count):
                start = starts[kept] = starts[n]
                logit = load(logits + start)
                total += where(logit >= cutoff, load(weights + start), 0.0)
                kept += any_lane(logit >= least)
            count = kept
        if sum_lanes(total) >= needed:
            low = middle
        else:
            high = middle
    return _nth_float(low)


@inlined
def _draw(weights: Floats, length: int, target: float) -> int:
    """The first token whose running sum exceeds `target`, or failing that the last possible."""
    token, running = 0, 0.0
    for i in range(length):
        if weights[i] > 0:
            token = i
            running += weights[i]
            if running > target:
                break
    return token


@inlined
def _first_reaching(logits: Floats, length: int, peak: float) -> int:
    for i in range(length):
        if logits[i] >= peak:
            return i
    return 0


@Kernel
def sample(row: int, raw_logits: Rows, vocabulary: int, rows: Sampling) -> None:
    length = (vocabulary + LANES - 1) // LANES * LANES
    logits, weights = stack_floats(length), stack_floats(length)
    peak = _clean(raw_logits[row], vocabulary, length, logits)
    log_total = math.log(_weigh(logits, length, peak, 1.0, -math.inf, weights))

    temperature = float64(rows.temperature[row])
    if rows.given_token[row] >= 0:
        token = rows.given_token[row]
    elif temperature == 0:
        token = _first_reaching(logits, vocabulary, peak)
    else:
        cutoff = -math.inf
        if 0 < rows.top_k[row] < vocabulary:
            for i in range(length):
                weights[i] = 1
            cutoff = _find_cutoff(logits, weights, length, peak, float64(rows.top_k[row]))
        mass = _weigh(logits, length, peak, temperature, cutoff, weights)
        if rows.top_p[row] < 1:
            cutoff = max(
                cutoff, _find_cutoff(logits, weights, length, peak, rows.top_p[row] * mass)
            )
            mass = _weigh(logits, length, peak, temperature, min(cutoff, peak), weights)
        if rows.min_p[row] > 0:
            cutoff = max(cutoff, peak + temperature * math.log(rows.min_p[row]))
            mass = _weigh(logits, length, peak, temperature, min(cutoff, peak), weights)
        token = _draw(weights, vocabulary, rows.uniform[row] * mass)
    rows.token_ids[row] = token
    rows.logprobs[row] = logits[token] - peak - log_total

    count = min(rows.top_count[row], MAX_TOP_LOGPROBS, vocabulary)
    if count > 0:
        top_ids = rows.top_token_ids + row * MAX_TOP_LOGPROBS
        find_largest(logits, vocabulary, count, top_ids)
        for rank in range(count):
            rows.top_logprobs[row][rank] = logits[top_ids[rank]] - peak - log_total
