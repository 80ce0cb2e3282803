from bisect import bisect_left
from collections.abc import Sequence


class Histogram:
    """For one thread. It takes no lock, as it may be called for every token."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        # The values up to each bound and above the one before, then those above all.
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


def decades(first: int, last: int) -> tuple[float, ...]:
    """Bounds from 10**first to 10**last, six to a decade."""
    steps = 1, 1.5, 2, 3, 5, 7.5
    return (*(float(f"{s}e{power}") for power in range(first, last) for s in steps), 10.0**last)
