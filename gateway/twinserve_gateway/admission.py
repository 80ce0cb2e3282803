"""This gateway's queue: its bound, its lanes, and whether it has drained."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from twinserve_gateway.errors import SHUTTING_DOWN, OverloadedError, UnavailableError
from twinserve_gateway.lane import Lane

# Lanes take prompts under 256 tokens, under 1,024, under 4,096, and so on.
_FIRST_LANE_BITS, _BITS_PER_LANE = 8, 2


class Admission:
    def __init__(self, max_queued: int, window: Callable[[], float]) -> None:
        self.is_draining = False
        self._max_queued = max_queued
        self._preparing = 0
        # Relays before their first token, and after it. The sets are weak because a client can
        # leave before its relay has started, and then nothing is there to remove it.
        self._waiting: WeakSet[object] = WeakSet()
        self._streaming: WeakSet[object] = WeakSet()
        self._lanes: defaultdict[int, Lane] = defaultdict(lambda: Lane(window))

    @property
    def queued(self) -> int:
        return self._preparing + len(self._waiting)

    @property
    def is_idle(self) -> bool:
        return not self.queued and not self._streaming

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

    def join(self, relay: object, prompt_tokens: int) -> Lane:
        """Each lane has a window of its own, so that short prompts never wait behind long ones."""
        self._waiting.add(relay)
        extra_bits = max(0, prompt_tokens.bit_length() - _FIRST_LANE_BITS)
        return self._lanes[math.ceil(extra_bits / _BITS_PER_LANE)]

    def begin_streaming(self, relay: object) -> None:
        self._waiting.discard(relay)
        self._streaming.add(relay)

    def leave(self, relay: object) -> None:
        self._waiting.discard(relay)
        self._streaming.discard(relay)

    def fill_windows(self) -> None:
        """For when the window has changed."""
        for lane in self._lanes.values():
            lane.fill_window()
