"""This gateway's queue: its bound, its order, and whether it has drained.

Workers get only a window of the requests that await a first token. The rest are held here, oldest
first until the queue stands. Then the newest go first, as the oldest are the likeliest to be
abandoned before they end. While clients abandon more than they finish, the window narrows, so that
what does start is quick.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from time import monotonic
from weakref import WeakSet

from twinserve_gateway.errors import SHUTTING_DOWN, OverloadedError, UnavailableError

STANDING_S = 0.5
# In a standing queue the oldest still gets every fourth turn, so a patient client never starves.
_TAKES_NEWEST = True, True, True, False
_NARROWEST_SHARE = 1 / 16


class Admission:
    def __init__(self, max_queued: int, window: Callable[[], float]) -> None:
        self.is_draining = False
        self._max_queued, self._window = max_queued, window
        self._preparing = 0
        # Relays before their first token, and after it. The sets are weak because a client can
        # leave before its relay has started, and then nothing is there to remove it.
        self._waiting: WeakSet[object] = WeakSet()
        self._streaming: WeakSet[object] = WeakSet()
        # Of the waiting, those held since a time, and those in the window.
        self._held: OrderedDict[object, tuple[float, asyncio.Event]] = OrderedDict()
        self._starting: set[object] = set()
        self._takes_newest = cycle(_TAKES_NEWEST)
        # Places taken off the window. None are, once nothing is held.
        self._narrowed = 0.0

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

    def join(self, relay: object) -> None:
        self._waiting.add(relay)

    async def wait_for_turn(self, relay: object) -> None:
        """Follow with `leave`, even if this is cancelled."""
        self._held[relay] = monotonic(), (turn := asyncio.Event())
        self._fill_window()
        await turn.wait()

    def begin_streaming(self, relay: object) -> None:
        self._waiting.discard(relay)
        self._starting.discard(relay)
        self._streaming.add(relay)
        self._fill_window()

    def leave(self, relay: object, has_finished: bool) -> None:
        if self._held.pop(relay, None) is None:
            self._narrowed += -1 if has_finished else 1
        for relays in self._waiting, self._starting, self._streaming:
            relays.discard(relay)
        self._fill_window()

    def _fill_window(self) -> None:
        window = self._window()
        self._narrowed = min(max(self._narrowed, 0), window * (1 - _NARROWEST_SHARE))
        while self._held and len(self._starting) < window - self._narrowed:
            oldest_since, _ = next(iter(self._held.values()))
            stands = monotonic() - oldest_since >= STANDING_S
            relay, (_, turn) = self._held.popitem(last=stands and next(self._takes_newest))
            self._starting.add(relay)
            turn.set()
        if not self._held:
            self._narrowed = 0
