"""Sampling in two launches, with no sort.

The first splits a row among many programs, each of which reports its share of the softmax's sum
and a shortlist of its likeliest tokens: just one for a plain greedy row. The second has a program
per row. A greedy row and the top logprobs need only the shortlists.

top_k and top_p each come down to a cut-off, found by searching the bits of a logit. The search
reads the shortlists, and goes over the whole row only if a token outside them could be kept.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.parameters import MAX_TOP_LOGPROBS, SamplingRows
from twinserve_kernels.triton.launcher import Launcher
from twinserve_kernels.triton.ranking import LOWEST_KEY, from_key, take_best, to_key

_SHARD_TOKENS = 2048
# Shards take turns at runs of ids, because tokenizers give the likely tokens neighbouring ones.
_RUN = tl.constexpr(16)
_LISTED = tl.constexpr(MAX_TOP_LOGPROBS)
# One program reads a whole row as this many segments side by side, a stretch of each at a time.
_SEGMENTS, _STRETCH = tl.constexpr(128), tl.constexpr(64)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def sample(launch: Launcher, logits: Tensor, rows: SamplingRows, live_rows: Tensor) -> None:
    count, vocabulary = logits.shape
    shards = triton.cdiv(vocabulary, _SHARD_TOKENS)
    # Ranks come before shards, so that the best n of every shard are adjacent.
    listed_logits = logits.new_empty((count, MAX_TOP_LOGPROBS, shards))
    listed_ids = torch.empty_like(listed_logits, dtype=torch.int32)
    # Relative to the shard's best logit: at temperature 1, then at the row's.
    masses = logits.new_empty((count, 2, shards))
    shared = (
        *(logits, live_rows, rows.temperature, rows.top_p, rows.top_k, rows.top_count),
        *(listed_logits, listed_ids, masses),
    )
    sizes = {"VOCABULARY": vocabulary, "SHARDS": shards}
    launch(_shortlist, (shards, count), *shared, **sizes, BLOCK=_SHARD_TOKENS)
    segment = triton.cdiv(vocabulary, _SEGMENTS.value * _STRETCH.value) * _STRETCH.value
    launch(
        _choose_token,
        (count,),
        *shared,
        rows.min_p,
        rows.given_token,
        rows.uniform,
        rows.token_ids,
        rows.logprobs,
        rows.top_token_ids,
        rows.top_logprobs,
        **sizes,
        SEGMENT=segment,
        SHARDS_BLOCK=triton.next_power_of_2(shards),
        LISTS_BLOCK=triton.next_power_of_2(shards * MAX_TOP_LOGPROBS),
        SEGMENT_BLOCK=triton.next_power_of_2(segment),
        num_warps=8 if launch.gpu.is_amd else 16,
    )


@triton.jit
def _load_logits(logits, ids, length):
    """NaN and ids past the end read as -inf, and +inf as the largest float."""
    values = tl.load(logits + ids, ids < length, other=-float("inf"))
    return tl.where(values > -float("inf"), tl.minimum(values, _LARGEST), -float("inf"))


@triton.jit
def _weigh(logits, peak, temperature):
    """Unnormalised probabilities. The bounds keep 0 * inf and inf - inf out of them."""
    coldness = 1.0 / tl.minimum(tl.maximum(temperature, 1e-30), 1e30)
    return tl.exp((logits - tl.maximum(peak, -_LARGEST)) * coldness)


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def _shortlist(
    logits,
    live_rows,
    temperatures,
    top_ps,
    top_ks,
    top_counts,
    listed_logits,
    listed_ids,
    masses,
    VOCABULARY: tl.constexpr,
    SHARDS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    shard, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    temperature = tl.load(temperatures + row)
    truncates = (temperature > 0) & ((tl.load(top_ps + row) < 1) | (tl.load(top_ks + row) > 0))
    count = tl.where(truncates, _LISTED, tl.minimum(tl.load(top_counts + row), _LISTED))
    if row >= tl.load(live_rows):
        return
    lanes = tl.arange(0, BLOCK)
    ids = (lanes // _RUN * SHARDS + shard) * _RUN + lanes % _RUN
    values = _load_logits(logits + row * VOCABULARY, ids, VOCABULARY)
    peak = tl.max(values)
    tl.store(masses + row * 2 * SHARDS + shard, tl.sum(_weigh(values, peak, 1.0)))
    if truncates:
        tl.store(masses + (row * 2 + 1) * SHARDS + shard, tl.sum(_weigh(values, peak, temperature)))
    keys = to_key(values)
    for rank in range(tl.maximum(count, 1)):
        key, token, keys = take_best(keys, ids)
        tl.store(listed_logits + (row * _LISTED + rank) * SHARDS + shard, from_key(key))
        tl.store(listed_ids + (row * _LISTED + rank) * SHARDS + shard, token)


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def _choose_token(
    logits,
    live_rows,
    temperatures,
    top_ps,
    top_ks,
    top_counts,
    listed_logits,
    listed_ids,
    masses,
    min_ps,
    given_tokens,
    uniforms,
    token_ids,
    logprobs,
    top_token_ids,
    top_logprobs,
    VOCABULARY: tl.constexpr,
    SHARDS: tl.constexpr,
    SEGMENT: tl.constexpr,
    SHARDS_BLOCK: tl.constexpr,
    LISTS_BLOCK: tl.constexpr,
    SEGMENT_BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    temperature, top_p = tl.load(temperatures + row), tl.load(top_ps + row)
    top_k, top_count = tl.load(top_ks + row), tl.load(top_counts + row)
    if row >= tl.load(live_rows):
        return
    logits += row * VOCABULARY
    listed_logits += row * _LISTED * SHARDS
    listed_ids += row * _LISTED * SHARDS
    masses += row * 2 * SHARDS

    shards = tl.arange(0, SHARDS_BLOCK)
    peaks = _load_logits(listed_logits, shards, SHARDS)
    peak_ids = tl.load(listed_ids + shards, shards < SHARDS, other=VOCABULARY)
    shard_masses = tl.load(masses + shards, shards < SHARDS, other=0.0)
    peak_key, token, _ = take_best(to_key(peaks), peak_ids)
    peak = from_key(peak_key)
    log_mass = tl.log(tl.sum(shard_masses * _weigh(peaks, peak, 1.0)))

    logit, given = peak, tl.load(given_tokens + row)
    if given >= 0:
        token = given
        logit = _load_logits(logits, token, VOCABULARY)
    elif temperature > 0:
        cutoff = tl.full((), LOWEST_KEY, tl.int32)
        if (top_k > 0) & (top_k < VOCABULARY):
            cutoff = _find_cutoff(
                logits, listed_logits, peak, None, top_k, VOCABULARY, SHARDS, LISTS_BLOCK
            )
        if top_p < 1:
            if cutoff == LOWEST_KEY:
                tempered = tl.load(masses + SHARDS + shards, shards < SHARDS, other=0.0)
                mass = tl.sum(tempered * _weigh(peaks, peak, temperature))
            elif _lists_cover(listed_logits, cutoff, SHARDS, LISTS_BLOCK):
                listed = _load_logits(listed_logits, tl.arange(0, LISTS_BLOCK), _LISTED * SHARDS)
                mass = tl.sum(_weigh_kept(listed, peak, temperature, cutoff))
            else:
                mass = tl.sum(
                    _weigh_segments(logits, peak, temperature, cutoff, VOCABULARY, SEGMENT)
                )
            nucleus = _find_cutoff(
                logits,
                listed_logits,
                peak,
                temperature,
                top_p * mass,
                VOCABULARY,
                SHARDS,
                LISTS_BLOCK,
            )
            cutoff = tl.minimum(tl.maximum(cutoff, nucleus), peak_key)
        min_p = tl.load(min_ps + row)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, to_key(peak + temperature * tl.log(min_p)))
        uniform = tl.load(uniforms + row)
        token = _draw(
            logits, peak, temperature, cutoff, uniform, VOCABULARY, SEGMENT, SEGMENT_BLOCK
        )
        logit = _load_logits(logits, token, VOCABULARY)
    tl.store(token_ids + row, token)
    tl.store(logprobs + row, logit - peak - log_mass)

    top_count = tl.minimum(top_count, min(_LISTED, VOCABULARY))
    if top_count > 0:
        entries = tl.arange(0, LISTS_BLOCK)
        keys = to_key(_load_logits(listed_logits, entries, top_count * SHARDS))
        ids = tl.load(listed_ids + entries, entries < top_count * SHARDS, other=VOCABULARY)
        for rank in range(top_count):
            key, likely, keys = take_best(keys, ids)
            tl.store(top_token_ids + row * _LISTED + rank, likely)
            tl.store(top_logprobs + row * _LISTED + rank, from_key(key) - peak - log_mass)


@triton.jit
def _lists_cover(listed_logits, cutoff, SHARDS: tl.constexpr, LISTS_BLOCK: tl.constexpr):
    """Whether every possible token whose key reaches `cutoff` is on a shortlist."""
    last_ranks = listed_logits + (_LISTED - 1) * SHARDS
    unlisted = tl.max(_load_logits(last_ranks, tl.arange(0, LISTS_BLOCK), SHARDS))
    return (cutoff > to_key(unlisted)) | (unlisted == -float("inf"))


@triton.jit
def _find_cutoff(
    logits,
    listed_logits,
    peak,
    temperature,
    needed,
    VOCABULARY: tl.constexpr,
    SHARDS: tl.constexpr,
    LISTS_BLOCK: tl.constexpr,
):
    """The largest key such that the tokens that reach it weigh at least `needed`.

    With no temperature, every token weighs 1.
    """
    cutoff = _search(listed_logits, peak, temperature, needed, _LISTED * SHARDS, LISTS_BLOCK)
    if not _lists_cover(listed_logits, cutoff, SHARDS, LISTS_BLOCK):
        cutoff = _search(logits, peak, temperature, needed, VOCABULARY, _SEGMENTS * _STRETCH)
    return cutoff


@triton.jit
def _search(logits, peak, temperature, needed, LENGTH: tl.constexpr, BLOCK: tl.constexpr):
    """`_find_cutoff` among LENGTH logits. Each pass tries three keys, which settles two bits."""
    cutoff = tl.full((), LOWEST_KEY, tl.int32)
    step = tl.full((), 1 << 30, tl.int32)
    while step > 0:
        low = cutoff + step
        middle = low + step
        high = middle + step
        low_mass = tl.zeros((BLOCK,), tl.float32)
        middle_mass, high_mass = low_mass, low_mass
        for start in range(0, LENGTH, BLOCK):
            values = _load_logits(logits, start + tl.arange(0, BLOCK), LENGTH)
            keys = to_key(values)
            weights = 1.0 if temperature is None else _weigh(values, peak, temperature)
            low_mass += tl.where(keys >= low, weights, 0.0)
            middle_mass += tl.where(keys >= middle, weights, 0.0)
            high_mass += tl.where(keys >= high, weights, 0.0)
        cutoff = tl.where(tl.sum(low_mass) >= needed, low, cutoff)
        cutoff = tl.where(tl.sum(middle_mass) >= needed, middle, cutoff)
        cutoff = tl.where(tl.sum(high_mass) >= needed, high, cutoff)
        step >>= 2
    return cutoff


@triton.jit
def _weigh_kept(logits, peak, temperature, cutoff):
    return tl.where(to_key(logits) >= cutoff, _weigh(logits, peak, temperature), 0.0)


@triton.jit
def _weigh_segments(
    logits, peak, temperature, cutoff, VOCABULARY: tl.constexpr, SEGMENT: tl.constexpr
):
    """The kept mass in each run of SEGMENT ids."""
    ids = tl.arange(0, _SEGMENTS)[:, None] * SEGMENT + tl.arange(0, _STRETCH)[None, :]
    total = tl.zeros(ids.shape, tl.float32)
    for start in range(0, SEGMENT, _STRETCH):
        values = _load_logits(logits, start + ids, VOCABULARY)
        total += _weigh_kept(values, peak, temperature, cutoff)
    return tl.sum(total, 1)


@triton.jit
def _draw(
    logits,
    peak,
    temperature,
    cutoff,
    uniform,
    VOCABULARY: tl.constexpr,
    SEGMENT: tl.constexpr,
    SEGMENT_BLOCK: tl.constexpr,
):
    """Picks a segment, then a token in it."""
    masses = _weigh_segments(logits, peak, temperature, cutoff, VOCABULARY, SEGMENT)
    target = uniform * tl.sum(masses)
    segment = _first_past(masses, target)
    target -= tl.sum(tl.where(tl.arange(0, _SEGMENTS) < segment, masses, 0.0))
    first = segment * SEGMENT
    end = tl.minimum(first + SEGMENT, VOCABULARY)
    values = _load_logits(logits, first + tl.arange(0, SEGMENT_BLOCK), end)
    return first + _first_past(_weigh_kept(values, peak, temperature, cutoff), target)


@triton.jit
def _first_past(weights, target):
    """Where the running sum first exceeds `target`. Rounding never leads it to a weight of 0."""
    indices = tl.arange(0, weights.shape[0])
    last_possible = tl.max(tl.where(weights > 0, indices, 0))
    past = (weights > 0) & (tl.cumsum(weights, 0) > target)
    return tl.min(tl.where(past, indices, last_possible))
