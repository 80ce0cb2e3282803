"""Counts this gateway's requests, to bound its queue and to know when it has drained."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from twinserve_gateway.errors import SHUTTING_DOWN, OverloadedError, UnavailableError


class Admission:
    def __init__(self, max_queued: int) -> None:
        self.is_draining = False
        # Relays before their first token, and after it. The sets are weak because a client can
        # leave before its relay has started, and then nothing is there to remove it.
        self.waiting: WeakSet[object] = WeakSet()
        self.streaming: WeakSet[object] = WeakSet()
        self._max_queued = max_queued
        self._preparing = 0

    @property
    def queued(self) -> int:
        return self._preparing + len(self.waiting)

    @property
    def is_idle(self) -> bool:
        return not self.queued and not self.streaming

    @contextmanager
    def admit(self, choices: int) -> Iterator[None]:
        """Holds a place for each choice until it has a relay. One free place admits them all."""
        if self.is_draining:
            raise UnavailableError(SHUTTING_DOWN)
        if self.queued >= self._max_queued:
            raise OverloadedError(f"the server is overloaded: {self.queued} requests are queued")
        self._preparing += choices
        try:
            yield
        finally:
            self._preparing -= choices
