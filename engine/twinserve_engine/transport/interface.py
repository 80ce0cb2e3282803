"""The two ends of a handoff. Every method here is called on the engine thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from twinserve_engine.cache.allocator import Lease


class HandoffError(Exception):
    pass


@dataclass(frozen=True)
class Fetch:
    """Decode's order to fill `lease` with the cache of a request's first `tokens` tokens.

    The lease has reserved their pages, and not yet taken them.
    """

    request_id: int
    prefill_address: str
    tokens: int
    lease: Lease
    # Called once, with None or the reason for failing, unless the fetch is cancelled first.
    on_end: Callable[[str | None], None]


class Transport(Protocol):
    """Decode's end."""

    def cached_tokens(self, request_id: int, replica: int) -> int | None:
        """How much of the prompt a lease on that replica would be spared. None: ask again later."""

    def start(self, fetch: Fetch) -> None: ...

    def cancel(self, request_id: int) -> None:
        """Nothing is written to the fetch's lease after this."""

    def offer(self, lease: Lease, token_ids: Sequence[int]) -> None:
        """Decode is about to release a fetched lease, which now holds the cache of these tokens."""


class Receiver(Protocol):
    """Prefill's end."""

    @property
    def tokens(self) -> int:
        """How many tokens decode expects."""

    @property
    def lent(self) -> Lease | None:
        """Decode's own lease, when both tiers use one pool and prefill can compute in place."""

    def has_room(self) -> bool:
        """False while decode is too far behind to be sent another chunk."""

    def send(self, lease: Lease, start: int, end: int) -> None:
        """Hands over tokens whose computation has been queued. The last chunk ends the handoff."""

    def fail(self, reason: str) -> None: ...


class CacheSource(Protocol):
    """The prefill tier, as a transport sees it."""

    def cached_tokens(self, request_id: int, replica: int) -> int | None:
        """None until the prompt has arrived."""

    def attach(self, request_id: int, receiver: Receiver) -> None: ...

    def keep_reply(self, lent: Lease, token_ids: Sequence[int]) -> None: ...

    def abort(self, request_id: int, reason: str) -> None:
        """An unknown or finished request is ignored."""
