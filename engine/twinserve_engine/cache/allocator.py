"""Who holds which KV pages and which slot.

A slot is a request's row in the page table and in the KDA state pools. Page 0 and slot 0 are
scratch for pad rows, and are never handed out. Each attention replica has pages and slots of its
own. The prefix cache may keep pages; those that no lease also holds count as free.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush


@dataclass(eq=False)
class Lease:
    """One holder's claim on a slot and on the pages of a sequence, in token order."""

    holder: str
    slot: int
    pages: list[int] = field(default_factory=list)
    replica: int = 0
    # Pages that are promised but not yet chosen, since cached ones may take their place.
    reserved: int = 0
    # How many of the pages the device's page table lists so far.
    mapped_pages: int = 0
    released: bool = False


class _CountedIds:
    """Ids 1 to `capacity`. The lowest goes first, so memory never needed is never touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.leases: Counter[int] = Counter()
        self.kept: set[int] = set()
        self.reserved = 0
        self._highest = 0
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.capacity - len(self.leases) - self.reserved

    def should_evict(self, most_kept: int) -> bool:
        """Whether the next id should come from the cache, rather than be an untouched one."""
        only_kept = self._highest - len(self.leases)
        return not self._returned and (self._highest == self.capacity or only_kept > most_kept)

    def take(self) -> int:
        if not self._returned:
            self._highest += 1
        taken = heappop(self._returned) if self._returned else self._highest
        self.leases[taken] = 1
        return taken

    def release(self, held: int) -> None:
        if others := self.leases.pop(held) - 1:
            self.leases[held] = others
        elif held not in self.kept:
            heappush(self._returned, held)

    def drop(self, kept: int) -> None:
        self.kept.remove(kept)
        if kept not in self.leases:
            heappush(self._returned, kept)


class Allocator:
    def __init__(self, pages: int, slots: int, page_size: int, replicas: int = 1) -> None:
        self.page_size = page_size
        self.replicas = replicas
        self._pages = [_CountedIds(pages) for _ in range(replicas)]
        self._slots = [_CountedIds(slots) for _ in range(replicas)]
        self.pages_held: Counter[str] = Counter()
        self.slots_held: Counter[str] = Counter()
        # The prefix cache sets these. `evict` drops some of a replica's pages that are only kept.
        self.evict: Callable[[int], None] | None = None
        self.most_kept = pages

    @property
    def free_pages(self) -> int:
        return sum(pages.free for pages in self._pages)

    @property
    def free_slots(self) -> int:
        return sum(slots.free for slots in self._slots)

    def slots_in_use(self, replica: int) -> int:
        return len(self._slots[replica].leases)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def replicas_with_room(self, tokens: int, leave_room_to_grow: bool = False) -> list[int]:
        """Least busy first. `leave_room_to_grow` spares a page for each slot in use."""
        fitting = [
            (-slots.free, -pages.free, replica)
            for replica, (pages, slots) in enumerate(zip(self._pages, self._slots, strict=True))
            if slots.free
            and pages.free >= self.pages_for(tokens) + leave_room_to_grow * len(slots.leases)
        ]
        return [replica for *_, replica in sorted(fitting)]

    def lease(self, holder: str, tokens: int, replica: int = 0) -> Lease:
        """A slot and a promise of pages for `tokens`, on a replica that has room."""
        lease = Lease(holder, self._slots[replica].take(), replica=replica)
        self.slots_held[holder] += 1
        self._reserve(lease, self.pages_for(tokens))
        return lease

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Gives the lease pages for `tokens` in all, or changes nothing and returns False."""
        missing = max(0, self.pages_for(tokens) - len(lease.pages))
        if missing - lease.reserved > self._pages[lease.replica].free:
            return False
        self._append(lease, self._take(lease.replica, missing))
        return True

    def adopt(self, lease: Lease, pages: Sequence[int]) -> None:
        """Appends pages that are already filled."""
        self._pages[lease.replica].leases.update(pages)
        self._append(lease, pages)

    def share(self, lease: Lease, holder: str) -> Lease:
        """A second claim on the same slot and pages."""
        assert not lease.released
        self._slots[lease.replica].leases[lease.slot] += 1
        self.slots_held[holder] += 1
        shared = Lease(holder, lease.slot, replica=lease.replica)
        self.adopt(shared, lease.pages)
        return shared

    def release(self, lease: Lease) -> None:
        assert not lease.released
        lease.released = True
        self._reserve(lease, -lease.reserved)
        self._slots[lease.replica].release(lease.slot)
        for page in lease.pages:
            self._pages[lease.replica].release(page)
        self.slots_held[lease.holder] -= 1
        self.pages_held[lease.holder] -= len(lease.pages)

    # For the prefix cache

    def keep(self, replica: int, page: int) -> None:
        self._pages[replica].kept.add(page)

    def take_to_keep(self, replica: int, count: int) -> list[int]:
        """Nothing if there is no room."""
        pages = self._pages[replica]
        taken = self._take(replica, count) if count <= pages.free else []
        pages.kept.update(taken)
        for page in taken:
            pages.release(page)
        return taken

    def is_only_kept(self, replica: int, page: int) -> bool:
        return page not in self._pages[replica].leases

    def drop(self, replica: int, kept: Sequence[int]) -> None:
        for page in kept:
            self._pages[replica].drop(page)

    def _take(self, replica: int, count: int) -> list[int]:
        pages, taken = self._pages[replica], []
        for _ in range(count):
            if pages.should_evict(self.most_kept):
                assert self.evict is not None
                self.evict(replica)
            taken.append(pages.take())
        return taken

    def _reserve(self, lease: Lease, count: int) -> None:
        lease.reserved += count
        self._pages[lease.replica].reserved += count
        self.pages_held[lease.holder] += count

    def _append(self, lease: Lease, pages: Sequence[int]) -> None:
        self._reserve(lease, -min(lease.reserved, len(pages)))
        lease.pages += pages
        self.pages_held[lease.holder] += len(pages)
