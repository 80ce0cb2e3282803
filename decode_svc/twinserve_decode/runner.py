"""Runs decode steps as captured graphs, one pair for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from twinserve_decode.buffers import StepBuffers
from twinserve_decode.scheduler import Row
from twinserve_engine.boundaries.forward import forward
from twinserve_engine.boundaries.plan import build_plan, declare_stages
from twinserve_engine.devices.interface import Download
from twinserve_engine.loading import LoadedModel


class _Step(NamedTuple):
    forward: Callable[[], None]
    sample: Callable[[], None]

    def run(self) -> None:
        self.forward()
        self.sample()


def bucket_sizes(largest: int) -> list[int]:
    """1, 2, 4, 8, then each at most half again the one before."""
    sizes = [1, 2, 4]
    while sizes[-1] < largest:
        power = 1 << sizes[-1].bit_length()
        sizes += [power, power * 3 // 2]
    return [size for size in sizes if size < largest] + [largest]


class DecodeRunner:
    def __init__(self, loaded: LoadedModel, largest_bucket: int) -> None:
        """Buckets past `largest_bucket` are launched kernel by kernel instead of captured."""
        self._loaded = loaded
        self._plan = build_plan(declare_stages(loaded.model.config), feeds_head=True)
        self._buffers = StepBuffers(loaded)
        slots = loaded.capacity.slots
        self._sizes = sorted({*bucket_sizes(slots), min(largest_bucket, slots)} - {0})
        self._graphs: dict[int, _Step] = {}
        # Largest first, so that the smaller ones fit in the memory that it leaves.
        for size in reversed(self._sizes):
            if size <= largest_bucket:
                self._graphs[size] = _Step(*map(loaded.model.kernels.capture, self._step(size)))
            elif loaded.device.defaults.warms_up:
                self._step(size).run()

    def launch(self, rows: Sequence[Row]) -> Download:
        """Queues one step. `buffers.read_tokens` reads the result."""
        self._loaded.pool.map_pages(row.lease for row in rows)
        self._buffers.fill(rows)
        size = self._sizes[bisect_left(self._sizes, len(rows))]
        (self._graphs.get(size) or self._step(size)).run()
        return self._buffers.collect(rows)

    def _step(self, size: int) -> _Step:
        model, caches = self._loaded.model, self._loaded.pool.layer_caches
        batch = model.kernels.prepare(self._buffers.batch(size))
        logits, sampling_rows = self._buffers.logits[:size], self._buffers.sampling_rows(size)
        return _Step(
            lambda: model.logits(forward(self._plan, model, caches, batch), batch, logits),
            lambda: model.kernels.sample(logits, sampling_rows, batch),
        )
