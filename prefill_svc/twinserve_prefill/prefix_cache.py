"""Keeps what earlier prompts computed, in pages that no request needs.

An entry is a KV page, or for hybrid models a snapshot of the KDA and convolution state. That state
cannot be rewound, so a prompt resumes only where there is a snapshot. Snapshots are stored in KV
pages too, so one pool and one least-recently-used order govern both.
"""

from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from twinserve_engine.cache.allocator import Allocator, Lease


class StateStore(Protocol):
    @property
    def snapshot_pages(self) -> int:
        """0 for a model with no state."""

    def save_state(self, lease: Lease, pages: Sequence[int]) -> None: ...

    def restore_state(self, lease: Lease, pages: Sequence[int]) -> None: ...


@dataclass(frozen=True)
class Match:
    replica: int
    # How many leading pages have their KV cached, and how many of those can be resumed from.
    known: int
    usable: int


class PrefixCache:
    def __init__(self, allocator: Allocator, states: StateStore, most_pages: int) -> None:
        """Beyond `most_pages`, cached pages are reused before untouched ones."""
        self._allocator = allocator
        self._states = states
        # By replica, then by (digest of the prefix, whether it is a snapshot). Oldest first.
        self._entries: list[OrderedDict[tuple[bytes, bool], list[int]]] = [
            OrderedDict() for _ in range(allocator.replicas)
        ]
        allocator.evict, allocator.most_kept = self._evict_one, most_pages

    @property
    def needs_snapshots(self) -> bool:
        return self._states.snapshot_pages > 0

    def match(self, replica: int, digests: Sequence[bytes]) -> Match:
        entries = self._entries[replica]
        known = usable = sum(1 for _ in takewhile(lambda d: (d, False) in entries, digests))
        while self.needs_snapshots and usable and (digests[usable - 1], True) not in entries:
            usable -= 1
        return Match(replica, known, usable)

    def pages(self, match: Match, digests: Sequence[bytes]) -> list[int]:
        entries = self._entries[match.replica]
        return [entries[digest, False][0] for digest in digests[: match.usable]]

    def restore_state(self, lease: Lease, digest: bytes) -> None:
        if self.needs_snapshots:
            self._states.restore_state(lease, self._entries[lease.replica][digest, True])

    def add_pages(self, lease: Lease, digests: Sequence[bytes], columns: range) -> None:
        entries = self._entries[lease.replica]
        for column in columns:
            if (digests[column], False) not in entries:
                entries[digests[column], False] = [lease.pages[column]]
                self._allocator.keep(lease.replica, lease.pages[column])

    def add_snapshot(self, lease: Lease, digest: bytes) -> None:
        """Of the lease's state after the queued steps. Skipped if there is no room."""
        entries = self._entries[lease.replica]
        if (digest, True) not in entries and (
            pages := self._allocator.take_to_keep(lease.replica, self._states.snapshot_pages)
        ):
            entries[digest, True] = pages
            self._states.save_state(lease, pages)

    def touch(self, replica: int, digests: Sequence[bytes], snapshots: Container[int]) -> None:
        """Marks a prefix as just used, with its snapshots after the given numbers of pages.

        The end of a prefix is worth nothing without its start, so it is made the older.
        """
        entries = self._entries[replica]
        for count in range(len(digests), 0, -1):
            for is_snapshot in (True, False) if count in snapshots else (False,):
                if (key := (digests[count - 1], is_snapshot)) in entries:
                    entries.move_to_end(key)

    def _evict_one(self, replica: int) -> None:
        """The allocator asks only when some kept page is held by no request."""
        entries = self._entries[replica]
        while True:
            key, pages = next(iter(entries.items()))
            if self._allocator.is_only_kept(replica, pages[0]):
                del entries[key]
                self._allocator.drop(replica, pages)
                return
            entries.move_to_end(key)
