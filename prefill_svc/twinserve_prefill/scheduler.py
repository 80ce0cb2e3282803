"""Decides which tokens of which prompts each prefill step computes."""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from twinserve_common.prefixes import digests_after
from twinserve_engine.cache.allocator import Allocator, Lease
from twinserve_engine.tokens import ScoredToken
from twinserve_engine.transport.interface import Receiver
from twinserve_prefill.pacing import WorkModel
from twinserve_prefill.prefix_cache import Match, PrefixCache

ROLE = "prefill"
# Short prompts overtake long ones, but the oldest always gets this share of a step.
_OLDEST_SHARE = 0.25


@dataclass(frozen=True)
class Scoring:
    """Asks for the logprobs of every token after the first, up to and with `next_token_id`."""

    next_token_id: int
    top_logprobs: int
    tokens: list[ScoredToken] = field(default_factory=list)


@dataclass(eq=False)
class Prompt:
    token_ids: Sequence[int]
    # Called once, with None or the reason for failing.
    on_end: Callable[[str | None], object]
    # One for each whole page before the last token, which is always computed. Empty: no caching.
    digests: Sequence[bytes] = ()
    # Token counts at which later prompts are expected to part from this one.
    resume_offsets: Sequence[int] = ()
    scoring: Scoring | None = None
    # Set when the request starts.
    cached_tokens: int = 0
    started_at: float = 0.0


@dataclass(eq=False, slots=True)
class _Job:
    request_id: int
    prompt: Prompt
    receiver: Receiver
    lease: Lease
    computed: int
    # The numbers of pages after which the state has a snapshot, or is to get one.
    snapshots: set[int]
    sent: int = 0

    @property
    def remaining(self) -> int:
        return len(self.prompt.token_ids) - self.computed

    def next_chunk(self, count: int) -> "Chunk":
        tokens, scoring, end = self.prompt.token_ids, self.prompt.scoring, self.computed + count
        following = -1
        if scoring is not None:
            following = tokens[end] if end < len(tokens) else scoring.next_token_id
        span = tokens[self.computed : end]
        return Chunk(self.request_id, self.lease, self.computed, span, scoring, following)


@dataclass(frozen=True)
class Chunk:
    request_id: int
    lease: Lease
    start: int
    token_ids: Sequence[int]
    scoring: Scoring | None = None
    # With `scoring`, the token after the chunk.
    next_token_id: int = -1

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class PrefillScheduler:
    def __init__(
        self, allocator: Allocator, cache: PrefixCache, chunk_tokens: int, work_model: WorkModel
    ) -> None:
        self._cache = cache
        self._page_size = allocator.page_size
        self._allocator = allocator
        self._chunk_tokens = chunk_tokens
        self._work_model = work_model
        # By request id. A request waits until it is in both; receivers keep decode's order.
        self._prompts: dict[int, Prompt] = {}
        self._receivers: dict[int, Receiver] = {}
        self._running: dict[int, _Job] = {}
        # Waiting requests, each with the job that must first reach a position.
        self._following: dict[int, tuple[_Job, int]] = {}
        # The pages that running prompts did not find cached, which spares a search of them all.
        self._being_computed: set[bytes] = set()
        # The digests of each prompt whose lease decode goes on with, in the same pool.
        self._lent_digests: WeakKeyDictionary[Lease, Sequence[bytes]] = WeakKeyDictionary()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._prompts)

    @property
    def queued_tokens(self) -> int:
        """Other threads read this, hence the copies."""
        started = sum(job.remaining for job in list(self._running.values()))
        return started + sum(len(prompt.token_ids) for prompt in list(self._prompts.values()))

    def submit(self, request_id: int, prompt: Prompt) -> None:
        if request_id in self._prompts or request_id in self._running:
            prompt.on_end("the request id is in use")
        else:
            self._prompts[request_id] = prompt

    def cached_tokens(self, request_id: int, replica: int) -> int | None:
        if (prompt := self._prompts.get(request_id)) is None:
            return None
        return self._cache.match(replica, prompt.digests).usable * self._page_size

    def attach(self, request_id: int, receiver: Receiver) -> None:
        if request_id in self._receivers or request_id in self._running:
            receiver.fail("the request id is in use")
        else:
            self._receivers[request_id] = receiver

    def abort(self, request_id: int, reason: str) -> None:
        prompt = self._prompts.pop(request_id, None)
        receiver = self._receivers.pop(request_id, None)
        self._following.pop(request_id, None)
        if job := self._running.pop(request_id, None):
            self._release(job)
            prompt, receiver = job.prompt, job.receiver
        if receiver is not None:
            receiver.fail(reason)
        if prompt is not None:
            prompt.on_end(reason)

    def keep_reply(self, lent: Lease, token_ids: Sequence[int]) -> None:
        """Caches the pages that decode added to a prompt, for a chat's next turn.

        A hybrid model could not resume after them, as decode takes no snapshots.
        """
        if (known := self._lent_digests.pop(lent, ())) and not self._cache.needs_snapshots:
            rest = token_ids[len(known) * self._page_size :]
            digests = [*known, *digests_after(known[-1], rest, self._page_size)]
            self._cache.add_pages(lent, digests, range(len(known), len(digests)))
            self._cache.touch(lent.replica, digests, ())

    def next_chunks(self, work_limit: float = math.inf) -> list[Chunk]:
        """For each replica, at most `chunk_tokens` tokens and about `work_limit` work.

        Follow with `hand_over`.
        """
        self._admit()
        ready = defaultdict(list)
        for job in self._running.values():
            # A cached prefix goes chunk by chunk too, which bounds the memory that it is staged in.
            while job.sent < job.computed and job.receiver.has_room():
                self._send(job, min(job.computed, job.sent + self._chunk_tokens))
            if job.receiver.has_room():
                ready[job.lease.replica].append(job)
        return [chunk for jobs in ready.values() for chunk in self._share_step(jobs, work_limit)]

    def _share_step(self, ready: list[_Job], work_limit: float) -> list[Chunk]:
        counts = dict.fromkeys(ready, 0)
        tokens_left, work_left = self._chunk_tokens, work_limit

        def give(job: _Job, share: float, at_least: int) -> None:
            nonlocal tokens_left, work_left
            start = job.computed + counts[job]
            wanted = min(self._next_cut(job) - start, int(tokens_left * share))
            count = max(at_least, self._work_model.tokens_within(start, wanted, work_left * share))
            counts[job] += count
            tokens_left -= count
            work_left = max(0, work_left - self._work_model.work(start, count))

        give(ready[0], _OLDEST_SHARE, at_least=1)
        for job in sorted(ready, key=lambda job: job.remaining):
            if not tokens_left or work_left < 1:
                break
            give(job, 1, at_least=0)
        return [job.next_chunk(count) for job, count in counts.items() if count]

    def hand_over(self, chunks: list[Chunk]) -> list[Prompt]:
        """Call once the chunks' computation is queued, before anything else changes.

        Returns the prompts that this step completes, for the caller to end when it is done.
        """
        completed = []
        for chunk in chunks:
            job = self._running[chunk.request_id]
            job.computed, digests = chunk.end, job.prompt.digests
            pages, partial = divmod(chunk.end, self._page_size)
            filled = range(chunk.start // self._page_size, min(pages, len(digests)))
            self._cache.add_pages(job.lease, digests, filled)
            if not partial and pages in job.snapshots:
                self._cache.add_snapshot(job.lease, digests[pages - 1])
            self._send(job, chunk.end)
            if not job.remaining:
                del self._running[chunk.request_id]
                self._release(job)
                completed.append(job.prompt)
        return completed

    def _send(self, job: _Job, end: int) -> None:
        job.receiver.send(job.lease, job.sent, end)
        job.sent = end

    def _next_cut(self, job: _Job) -> int:
        cuts = (pages * self._page_size for pages in job.snapshots)
        return min((cut for cut in cuts if cut > job.computed), default=len(job.prompt.token_ids))

    def _release(self, job: _Job) -> None:
        self._cache.touch(job.lease.replica, job.prompt.digests, job.snapshots)
        self._allocator.release(job.lease)
        found = job.prompt.cached_tokens // self._page_size
        self._being_computed.difference_update(job.prompt.digests[found:])

    def _admit(self) -> None:
        """Leases a whole prompt at once, so that a started request can always finish."""
        for request_id in list(self._receivers):
            prompt, receiver = self._prompts.get(request_id), self._receivers[request_id]
            if prompt is None or self._awaits_a_prefix(request_id):
                continue
            if receiver.tokens != len(prompt.token_ids):
                self.abort(request_id, "decode and the gateway disagree on the prompt's length")
                continue
            if receiver.lent is not None:
                replicas = [receiver.lent.replica]
            elif not (replicas := self._allocator.replicas_with_room(receiver.tokens)):
                return  # Later requests must not take the pages that this one waits for.
            if prompt.scoring is not None:  # The cache holds no logprobs.
                self._start(request_id, Match(replicas[0], known=0, usable=0))
                continue
            matches = (self._cache.match(replica, prompt.digests) for replica in replicas)
            match = max(matches, key=lambda match: match.usable)
            if not self._follow_a_running_prompt(request_id, match, replicas):
                self._start(request_id, match)

    def _follow_a_running_prompt(self, request_id: int, match: Match, replicas: list[int]) -> bool:
        """Waits for a running prompt that is about to cache more of this one."""
        digests = self._prompts[request_id].digests
        if match.usable == len(digests) or digests[match.usable] not in self._being_computed:
            return False
        for job in self._running.values():
            shared = _shared_pages(digests, job.prompt.digests)
            ahead = shared * self._page_size > max(job.computed, match.usable * self._page_size)
            if ahead and job.lease.replica in replicas and job.receiver.has_room():
                if self._cache.needs_snapshots:
                    job.snapshots.add(shared)
                self._following[request_id] = job, shared * self._page_size
                return True
        return False

    def _awaits_a_prefix(self, request_id: int) -> bool:
        if request_id not in self._following:
            return False
        job, position = self._following[request_id]
        if job.computed < position and not job.lease.released and job.receiver.has_room():
            return True
        del self._following[request_id]
        return False

    def _start(self, request_id: int, match: Match) -> None:
        prompt, receiver = self._prompts.pop(request_id), self._receivers.pop(request_id)
        allocator, digests = self._allocator, prompt.digests
        lease = receiver.lent or allocator.lease(ROLE, receiver.tokens, match.replica)
        # Before taking fresh pages, which may evict.
        allocator.adopt(lease, self._cache.pages(match, digests))
        if match.usable:
            self._cache.restore_state(lease, digests[match.usable - 1])
        snapshots = set()
        if self._cache.needs_snapshots:
            # Where it was resumed, where it parts from earlier prompts, and where later ones will.
            hinted = (min(at // self._page_size, len(digests)) for at in prompt.resume_offsets)
            snapshots = {match.usable, match.known, *hinted} - {0}
            self._cache.touch(match.replica, digests[: match.usable], snapshots)
        allocator.grow(lease, receiver.tokens)
        if lease is receiver.lent:
            self._lent_digests[lease] = digests
            lease = allocator.share(lease, ROLE)
        self._being_computed.update(digests[match.usable :])
        prompt.started_at = time.monotonic()
        cached = prompt.cached_tokens = match.usable * self._page_size
        self._running[request_id] = _Job(request_id, prompt, receiver, lease, cached, snapshots)


def _shared_pages(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    pages = range(min(len(first), len(second)))
    return bisect_left(pages, True, key=lambda page: first[page] != second[page])
