"""The decode tier as the engine loop sees it."""

from collections.abc import Callable
from functools import cache

from twinserve_common.settings import WorkerSettings
from twinserve_decode.runner import DecodeRunner
from twinserve_decode.scheduler import ROLE, DecodeScheduler
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import LaunchedStep, TierLoad
from twinserve_engine.transport.interface import Transport

_DEFAULT_LARGEST_GRAPH = 256


class DecodeTier:
    def __init__(self, loaded: LoadedModel, settings: WorkerSettings, transport: Transport) -> None:
        self._allocator = loaded.pool.allocator
        largest_graph = settings.cuda_graph_max_bs or _DEFAULT_LARGEST_GRAPH
        self._runner = DecodeRunner(loaded, largest_graph, settings.enable_fused_all_reduce)
        self.scheduler = DecodeScheduler(self._allocator, transport)
        self._finish_previous: Callable[[], None] = lambda: None

    def launch(self) -> LaunchedStep | None:
        rows = self.scheduler.next_rows()
        if not rows:
            return None
        marker, read_tokens = self._runner.launch(rows, self._finish_previous)

        @cache  # The next step may need this one's tokens before the loop comes to it.
        def finish() -> None:
            marker.wait()
            self.scheduler.complete(rows, read_tokens())

        self._finish_previous = finish
        return LaunchedStep(marker, finish)

    def load(self) -> TierLoad:
        return TierLoad(
            ROLE,
            self.scheduler.running,
            self.scheduler.waiting,
            self._allocator.pages_held[ROLE],
            self._allocator.slots_held[ROLE],
            self.scheduler.preemptions,
        )
