"""The prefill tier as the engine loop sees it."""

import math
from collections import defaultdict
from collections.abc import Callable

from twinserve_common.settings import WorkerSettings
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import LaunchedStep, TierLoad
from twinserve_kernels.batch import PAGE_SIZE
from twinserve_prefill.pacing import Pacer, WorkModel
from twinserve_prefill.prefix_cache import PrefixCache
from twinserve_prefill.runner import PrefillRunner
from twinserve_prefill.scheduler import ROLE, PrefillScheduler


class PrefillTier:
    def __init__(
        self,
        loaded: LoadedModel,
        settings: WorkerSettings,
        streams_are_waiting: Callable[[], bool] = lambda: False,
    ) -> None:
        self._device = device = loaded.device
        self._allocator = loaded.pool.allocator
        self._streams_are_waiting = streams_are_waiting
        config = loaded.model.config
        weights = config.active_weights(config.stages)
        self._work_model = WorkModel(weights / max(config.attention_products, 1))
        self._pacer = Pacer(device.defaults.shared_chunk_seconds)
        self._runner = PrefillRunner(loaded)
        chunk_tokens = settings.chunked_prefill_size or device.defaults.chunk_tokens
        page_bytes = PAGE_SIZE * max(loaded.pool.shard.layout.token_bytes, 1)
        most_pages = min(loaded.capacity.pages, device.defaults.prefix_cache_bytes / page_bytes)
        cache = PrefixCache(self._allocator, loaded.pool, int(most_pages))
        self.scheduler = PrefillScheduler(self._allocator, cache, chunk_tokens, self._work_model)
        if device.defaults.warms_up:
            self._runner.warm_up(chunk_tokens)

    def launch(self, finish_launched: Callable[[], None]) -> LaunchedStep | None:
        paced = self._streams_are_waiting()
        chunks = self.scheduler.next_chunks(self._pacer.work_limit if paced else math.inf)
        if not chunks:
            return None
        started = self._device.mark()
        record_scores = self._runner.run(chunks)
        ended = self._device.mark()
        completed = self.scheduler.hand_over(chunks)
        work: dict[int, float] = defaultdict(float)
        for chunk in chunks:
            work[chunk.lease.replica] += self._work_model.work(chunk.start, len(chunk.token_ids))

        def finish() -> None:
            self._pacer.record(max(work.values()), ended.seconds_since(started))
            record_scores()
            for prompt in completed:
                prompt.on_end(None)

        return LaunchedStep(ended, finish)

    def load(self) -> TierLoad:
        queued_tokens = self.scheduler.queued_tokens
        return TierLoad.of(ROLE, self.scheduler, self._allocator, queued_tokens=queued_tokens)
