"""What a worker's servicers count and trace. Belongs to the event loop."""

import asyncio

import numpy as np

from twinserve.v1 import worker_pb2
from twinserve_common.telemetry.histogram import Histogram, decades
from twinserve_common.telemetry.tracing import Span, Tracer
from twinserve_engine.loop import EngineLoop
from twinserve_engine.moe.placement import group_loads
from twinserve_engine.moe.recorder import ExpertRecorder

# Each reading waits for the steps that are queued on the device.
_EXPERT_WINDOW_S = 5.0


class WorkerTelemetry:
    def __init__(self, role: str) -> None:
        self.tracer = Tracer(role)
        self.expert_load_imbalance: float | None = None
        self._totals = worker_pb2.PrefillTotals()
        self._handoff_seconds = Histogram(decades(-4, 1))

    def continue_trace(self, name: str, traceparent: str) -> Span | None:
        return self.tracer.start(name, traceparent) if traceparent else None

    def count_lookup(self, tokens: int, cached_tokens: int) -> None:
        self._totals.queried_tokens += tokens
        self._totals.cached_tokens += cached_tokens

    def count_handoff(self, size: int, seconds: float) -> None:
        self._totals.handoff_bytes += size
        self._handoff_seconds.observe(seconds)

    def prefill_totals(self) -> worker_pb2.PrefillTotals:
        self._totals.handoff_seconds.CopyFrom(worker_pb2.Histogram(**vars(self._handoff_seconds)))
        return self._totals

    async def watch_experts(self, recorder: ExpertRecorder | None, engine: EngineLoop) -> None:
        """Never returns. A window with no tokens counts as balanced."""
        if recorder is None:
            return await asyncio.Future()

        def read() -> tuple[np.ndarray, list[np.ndarray]]:
            return recorder.read_totals(), [layer.placement for layer in recorder.layers.values()]

        self.expert_load_imbalance, earlier = 1.0, None
        while True:
            totals, placements = await engine.ask(read)
            if earlier is not None:
                self.expert_load_imbalance = load_imbalance(placements, totals - earlier)
            earlier = totals
            await asyncio.sleep(_EXPERT_WINDOW_S)


def load_imbalance(placements: list[np.ndarray], counts: np.ndarray) -> float:
    """Layers run in turn, and each waits for its busiest group."""
    loads = np.stack([group_loads(*layer) for layer in zip(placements, counts, strict=True)])
    return float(loads.max(1).sum() / loads.mean(1).sum()) if loads.any() else 1.0
