"""The KDA decode step as a share of bandwidth and against fla, both replayed from graphs."""

import statistics
from collections.abc import Callable, Iterator, Sequence

import torch

from benchmarks.gpu.harness import Bench, Figure
from benchmarks.gpu.kda_layers import Ours, matching_fla, shapes, why_no_fla

# Each has its own states, so that from 16 rows on they have left the L2 cache by its next turn.
_LAYERS = 8
_BANDWIDTH_FROM_ROWS = 64


@torch.no_grad()
def measure(bench: Bench) -> Iterator[Figure]:
    no_fla = why_no_fla(bench)
    for shape in shapes(bench):
        ratios = {}
        for rows in [2] if bench.toy else [1, 16, 64, 256]:
            layers = [Ours(bench, shape, [1] * rows, decode=True) for _ in range(_LAYERS)]
            seconds = _seconds_per_layer(bench, layers)
            yield Figure(
                f"KDA decode, {shape}, batch {rows}: share of bandwidth",
                100 * layers[0].least_bytes / seconds / bench.bandwidth,
                "%",
                target=80 if rows >= _BANDWIDTH_FROM_ROWS else None,
                detail=f"{seconds * 1e6:.1f} us",
            )
            if not no_fla:
                ratios[rows] = _seconds_per_layer(bench, list(map(matching_fla, layers))) / seconds
        yield Figure(
            f"KDA decode, {shape}, against fla",
            None if no_fla else statistics.geometric_mean(ratios.values()),
            "x",
            target=2,
            detail=no_fla or ", ".join(f"{ratio:.1f} at {rows}" for rows, ratio in ratios.items()),
        )


def _seconds_per_layer(bench: Bench, layers: Sequence[Callable[[], object]]) -> float:
    return bench.seconds(lambda: [layer() for layer in layers], graph=True) / len(layers)
