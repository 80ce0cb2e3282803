"""The order in which requests of about one length go to the workers.

Workers get only a window of those that await a first token. The rest are held here, oldest first
until the queue stands. Then the newest go first, as the oldest are the likeliest to be abandoned
before they end. While clients abandon more than they finish, the window narrows, so that what does
start is quick.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from itertools import cycle
from time import monotonic
from weakref import WeakSet

STANDING_S = 0.5
# In a standing queue the oldest still gets every fourth turn, so a patient client never starves.
_TAKES_NEWEST = True, True, True, False
_NARROWEST_SHARE = 1 / 16


class Lane:
    def __init__(self, window: Callable[[], float]) -> None:
        self._window = window
        # Relays that are held since a time, and those in the window.
        self._held: OrderedDict[object, tuple[float, asyncio.Event]] = OrderedDict()
        self._starting: set[object] = set()
        self._takes_newest = cycle(_TAKES_NEWEST)
        # Places taken off the window. None are, once nothing is held.
        self._narrowed = 0.0
        self._abandoned: WeakSet[object] = WeakSet()

    async def wait_for_turn(self, relay: object) -> None:
        """Follow with `leave`, even if this is cancelled."""
        self._held[relay] = monotonic(), (turn := asyncio.Event())
        self.fill_window()
        await turn.wait()

    def note_finished(self) -> None:
        self._narrowed -= 1

    def note_abandoned(self, relay: object, request: object) -> None:
        """A request counts once, however many of its choices had started."""
        if relay not in self._held and request not in self._abandoned:
            self._abandoned.add(request)
            self._narrowed += 1

    def leave(self, relay: object) -> None:
        """It has its first token, or has ended."""
        self._held.pop(relay, None)
        self._starting.discard(relay)
        self.fill_window()

    def fill_window(self) -> None:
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
