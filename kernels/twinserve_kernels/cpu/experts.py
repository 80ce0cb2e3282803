"""A mixture of experts: choose, sort the choices by expert, multiply, and combine.

A choice is one of a row's `top_k` experts, numbered `row * top_k + rank`.
"""

import math
from typing import NamedTuple

from numba import float64, int64

from twinserve_kernels.cpu.activations import exp, sigmoid
from twinserve_kernels.cpu.kernel import Kernel, compiled
from twinserve_kernels.cpu.matmul import multiply_strip
from twinserve_kernels.cpu.norms import add_scaled
from twinserve_kernels.cpu.packing import Matrices
from twinserve_kernels.cpu.pointers import (
    Floats,
    Ints,
    Rows,
    clear,
    copy,
    is_null,
    stack_floats,
    stack_ints,
)
from twinserve_kernels.cpu.ranking import find_largest
from twinserve_kernels.cpu.simd import LANES, load_part, store_part


class Router(NamedTuple):
    top_k: int
    normalize: bool
    scale: float
    bias: Floats
    groups: int
    kept_groups: int


class Runs(NamedTuple):
    """The choices in order of expert. Each expert that was chosen has a run of them."""

    run_count: Ints  # [1]
    experts: Ints  # [runs]
    starts: Ints  # [runs + 1]
    places: Ints  # [choices] where each choice is in this order, or -1 if its expert is elsewhere


@compiled
def _drop_groups(merits: Floats, experts: int, router: Router) -> None:
    size = experts // router.groups
    group_merits, best = stack_floats(router.groups), stack_ints(max(2, router.groups))
    for group in range(router.groups):
        members = merits + group * size
        find_largest(members, size, min(2, size), best)
        group_merits[group] = members[best[0]] + (members[best[1]] if size > 1 else 0)
    find_largest(group_merits, router.groups, router.groups, best)
    for rank in range(router.kept_groups, router.groups):
        for member in range(size):
            merits[best[rank] * size + member] = -math.inf


@Kernel
def choose_experts(
    row: int, logits: Rows, experts: int, router: Router, ids: Ints, weights: Rows
) -> None:
    scores, merits = stack_floats(experts), stack_floats(experts)
    chosen = ids + row * router.top_k
    total = 1.0
    if is_null(router.bias):
        find_largest(logits[row], experts, 1, chosen)
        for i in range(0, experts, LANES):
            shifted = load_part(logits[row], i, experts) - logits[row][chosen[0]]
            store_part(scores, i, experts, exp(shifted))
        total = 0.0
        for expert in range(experts):
            total += scores[expert]
        copy(merits, scores, experts)
    else:
        for i in range(0, experts, LANES):
            score = sigmoid(load_part(logits[row], i, experts))
            store_part(scores, i, experts, score)
            store_part(merits, i, experts, score + load_part(router.bias, i, experts))
    if router.kept_groups < router.groups:
        _drop_groups(merits, experts, router)
    find_largest(merits, experts, router.top_k, chosen)
    if router.normalize:
        total = 1e-20 * total
        for rank in range(router.top_k):
            total += scores[chosen[rank]]
    for rank in range(router.top_k):
        weights[row][rank] = scores[chosen[rank]] / total * router.scale


@Kernel
def sort_choices(
    _task: int,
    ids: Ints,
    ids_stride: int,
    rows: int,
    live_rows: Ints,
    top_k: int,
    experts: int,
    runs: Runs,
    sources: Ints,
) -> None:
    """A counting sort. `sources` takes the row of each sorted choice."""
    rows = min(rows, live_rows[0])
    counts, cursors = stack_ints(experts), stack_ints(experts)
    for expert in range(experts):
        counts[expert] = 0
    for row in range(rows):
        for rank in range(top_k):
            expert = ids[row * ids_stride + rank]
            if 0 <= expert < experts:
                counts[expert] += 1
    run, runs.starts[0] = 0, 0
    for expert in range(experts):
        if counts[expert]:
            cursors[expert] = runs.starts[run]
            runs.experts[run] = expert
            runs.starts[run + 1] = runs.starts[run] + counts[expert]
            run += 1
    runs.run_count[0] = run
    for row in range(rows):
        for rank in range(top_k):
            expert, place = ids[row * ids_stride + rank], -1
            if 0 <= expert < experts:
                place = cursors[expert]
                sources[place] = row
                cursors[expert] += 1
            runs.places[row * top_k + rank] = place


@Kernel
def multiply_runs(
    task: int, x: Rows, sources: Ints, runs: Runs, weights: Matrices, limit: float, out: Rows
) -> None:
    """A task is one run by one strip of its expert."""
    run, part = divmod(task, weights.strips)
    strip = runs.experts[run] * weights.strips + part
    next_strip = strip + 1
    if part + 1 == weights.strips and run + 1 < runs.run_count[0]:
        next_strip = runs.experts[run + 1] * weights.strips
    first, end = int64(runs.starts[run]), int64(runs.starts[run + 1])
    multiply_strip(x, sources, first, end, weights, strip, next_strip, limit, out)


@Kernel
def combine_choices(
    row: int,
    results: Rows,
    places: Ints,
    weights: Rows,
    top_k: int,
    addend: Rows,
    width: int,
    out: Rows,
) -> None:
    if is_null(addend[0]):
        clear(out[row], width)
    else:
        copy(out[row], addend[row], width)
    for rank in range(top_k):
        place = places[row * top_k + rank]
        if place >= 0:
            add_scaled(out[row], results[place], float64(weights[row][rank]), width)
