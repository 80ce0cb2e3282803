"""Who holds which KV pages and which slot.

A slot is a request's row in the page table and in the KDA state pools. Page 0 and slot 0 are
scratch for pad rows, and are never handed out. Each attention replica has pages and slots of its
own.
"""

from collections import Counter
from dataclasses import dataclass, field
from heapq import heappop, heappush


@dataclass(eq=False)
class Lease:
    """One holder's claim on a slot and on the pages of a sequence, in token order."""

    holder: str
    slot: int
    pages: list[int] = field(default_factory=list)
    replica: int = 0
    # How many of the pages the device's page table lists so far.
    mapped_pages: int = 0
    released: bool = False


class _CountedIds:
    """Ids 1 to `capacity`. The lowest goes first, so memory never needed is never touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders: dict[int, int] = {}
        self._returned: list[int] = []

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def take(self) -> int:
        taken = heappop(self._returned) if self._returned else len(self._holders) + 1
        self._holders[taken] = 1
        return taken

    def retain(self, held: int) -> None:
        self._holders[held] += 1

    def release(self, held: int) -> None:
        self._holders[held] -= 1
        if not self._holders[held]:
            del self._holders[held]
            heappush(self._returned, held)


class Allocator:
    def __init__(self, pages: int, slots: int, page_size: int, replicas: int = 1) -> None:
        self.page_size = page_size
        self._pages = [_CountedIds(pages) for _ in range(replicas)]
        self._slots = [_CountedIds(slots) for _ in range(replicas)]
        self.pages_held: Counter[str] = Counter()
        self.slots_held: Counter[str] = Counter()

    @property
    def free_pages(self) -> int:
        return sum(pages.free for pages in self._pages)

    @property
    def free_slots(self) -> int:
        return sum(slots.free for slots in self._slots)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def lease(self, holder: str, tokens: int, leave_room_to_grow: bool = False) -> Lease | None:
        """A slot and room for `tokens` on the least busy replica that has them, if any does.

        `leave_room_to_grow` keeps a page free for each slot that the replica has in use.
        """
        fitting = [
            (slots.free, pages.free, -replica)
            for replica, (pages, slots) in enumerate(zip(self._pages, self._slots, strict=True))
            if slots.free and pages.free >= self.pages_for(tokens) + leave_room_to_grow * slots.used
        ]
        if not fitting:
            return None
        replica = -max(fitting)[-1]
        lease = Lease(holder, self._slots[replica].take(), replica=replica)
        self.slots_held[holder] += 1
        self.grow(lease, tokens)
        return lease

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Makes room for `tokens` in all, or changes nothing and returns False."""
        pages, missing = self._pages[lease.replica], self.pages_for(tokens) - len(lease.pages)
        if missing > pages.free:
            return False
        for _ in range(missing):
            lease.pages.append(pages.take())
            self.pages_held[lease.holder] += 1
        return True

    def share(self, lease: Lease, holder: str) -> Lease:
        """A second claim on the same slot and pages."""
        assert not lease.released
        self._slots[lease.replica].retain(lease.slot)
        for page in lease.pages:
            self._pages[lease.replica].retain(page)
        self.slots_held[holder] += 1
        self.pages_held[holder] += len(lease.pages)
        return Lease(holder, lease.slot, list(lease.pages), lease.replica)

    def release(self, lease: Lease) -> None:
        assert not lease.released
        lease.released = True
        self._slots[lease.replica].release(lease.slot)
        for page in lease.pages:
            self._pages[lease.replica].release(page)
        self.slots_held[lease.holder] -= 1
        self.pages_held[lease.holder] -= len(lease.pages)
