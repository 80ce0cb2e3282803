"""Handoff inside one worker: prefill computes into decode's pages, and no bytes move."""

from collections.abc import Sequence

from twinserve_engine.cache.allocator import Lease
from twinserve_engine.transport.interface import CacheSource, Fetch


class LocalTransport:
    def __init__(self, source: CacheSource) -> None:
        self._source = source

    def cached_tokens(self, request_id: int, replica: int) -> int | None:
        return self._source.cached_tokens(request_id, replica)

    def start(self, fetch: Fetch) -> None:
        self._source.attach(fetch.request_id, _LocalReceiver(fetch))

    def cancel(self, request_id: int) -> None:
        self._source.abort(request_id, "decode cancelled its fetch")

    def offer(self, lease: Lease, token_ids: Sequence[int]) -> None:
        self._source.keep_reply(lease, token_ids)


class _LocalReceiver:
    def __init__(self, fetch: Fetch) -> None:
        self.tokens = fetch.tokens
        self.lent = fetch.lease
        self._on_end = fetch.on_end

    def has_room(self) -> bool:
        return True

    def send(self, lease: Lease, start: int, end: int) -> None:
        if end == self.tokens:
            self._on_end(None)

    def fail(self, reason: str) -> None:
        if not self.lent.released:  # Otherwise it was decode that cancelled.
            self._on_end(reason)
