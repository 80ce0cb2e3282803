"""KDA prefill against fla, launched eagerly on both sides, as prefill is.

fla autotunes on its first run on a machine, which takes minutes. Triton keeps the results on disk,
so a run that is cut short goes further the next time.
"""

import statistics
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu.harness import Bench, Figure
from benchmarks.gpu.kda_layers import Ours, Shape, matching_fla, shapes, why_no_fla

# Tokens in all, and sequences.
_STEPS = [(512, 1), (512, 8), (2048, 1), (2048, 8), (2048, 32), (8192, 1), (8192, 8), (8192, 32)]


def measure(bench: Bench) -> Iterator[Figure]:
    steps = [(70, 1), (70, 2)] if bench.toy else _STEPS
    tokens, most = steps[-1]
    for shape in shapes(bench):
        for sequences in (1, most):
            ours = Ours(bench, shape, _uneven(tokens, sequences), decode=False)
            seconds = bench.seconds(ours)
            yield Figure(
                f"KDA prefill, {shape}, {tokens:,} tokens in {sequences}: share of bandwidth",
                100 * ours.least_bytes / seconds / bench.bandwidth,
                "%",
                detail=f"{seconds * 1e6:.0f} us",
            )
    for shape in shapes(bench):
        what = f"KDA prefill, {shape}, against chunk_kda"
        if reason := why_no_fla(bench):
            yield Figure(what, None, "x", target=2, detail=reason)
        else:
            yield from _against_fla(bench, shape, steps, what)


@torch.no_grad()
def _against_fla(
    bench: Bench, shape: Shape, steps: list[tuple[int, int]], what: str
) -> Iterator[Figure]:
    """The target is against chunk_kda alone, though our side also convolves and normalises."""
    ratios, same_work = {}, []
    for tokens, sequences in steps:
        ours = Ours(bench, shape, _uneven(tokens, sequences), decode=False)
        fla, seconds = matching_fla(ours), bench.seconds(ours)
        chunk_kda = partial(fla.recur, fla.convolve())
        ratios[f"{tokens:,} tokens in {sequences}"] = bench.seconds(chunk_kda) / seconds
        same_work.append(bench.seconds(fla) / seconds)
    worst = min(ratios, key=ratios.__getitem__)
    each = " ".join(f"{ratio:.1f}" for ratio in ratios.values())
    yield Figure(what, statistics.geometric_mean(ratios.values()), "x", target=2, detail=each)
    yield Figure(f"{what}, worst case", ratios[worst], "x", target=1, detail=worst)
    yield Figure(
        f"{what} with fla's convolution and norm",
        statistics.geometric_mean(same_work),
        "x",
        detail=f"the same work on both sides; worst {min(same_work):.2f}x",
    )


def _uneven(tokens: int, sequences: int) -> list[int]:
    """Lengths that end inside chunks, as real prompts do."""
    mean = tokens // sequences
    lengths = [mean + (-1) ** index * (mean // 3) for index in range(sequences - 1)]
    return [*lengths, tokens - sum(lengths)]
