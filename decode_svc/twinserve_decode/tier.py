"""The decode tier as the engine loop sees it."""

from collections.abc import Callable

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
        self._runner = DecodeRunner(loaded, largest_graph)
        self.scheduler = DecodeScheduler(self._allocator, transport)

    def launch(self, finish_launched: Callable[[], None]) -> LaunchedStep | None:
        rows = self.scheduler.next_rows()
        if not rows:
            return None
        marker, read_tokens = self._runner.launch(rows, finish_launched)
        return LaunchedStep(marker, lambda: self.scheduler.complete(rows, read_tokens()))

    def load(self) -> TierLoad:
        preemptions = self.scheduler.preemptions
        return TierLoad.of(ROLE, self.scheduler, self._allocator, preemptions=preemptions)
