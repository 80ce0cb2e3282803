"""Decides which tokens of which prompts each prefill step computes."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from twinserve_engine.cache.allocator import Allocator, Lease
from twinserve_engine.transport.interface import Receiver

ROLE = "prefill"
# Short prompts overtake long ones, but the oldest always gets this share of a step.
_OLDEST_SHARE = 0.25


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    # Called once, with None or the reason for failing.
    on_end: Callable[[str | None], object]


@dataclass(eq=False)
class _Job:
    request_id: int
    prompt: Prompt
    receiver: Receiver
    lease: Lease
    computed: int = 0

    @property
    def remaining(self) -> int:
        return len(self.prompt.token_ids) - self.computed


@dataclass(frozen=True)
class Chunk:
    request_id: int
    lease: Lease
    start: int
    token_ids: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True)
class WorkModel:
    """Counts work in tokens at position 0. Attention makes later tokens dearer."""

    # The position at which a token costs double.
    doubling_position: float = math.inf

    def work(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) / self.doubling_position)

    def tokens_within(self, start: int, wanted: int, work: float) -> int:
        """Errs low, by pricing every token as the dearest one that could be taken."""
        most = min(wanted, work)
        return int(min(most, work / (1 + (start + most) / self.doubling_position)))


class PrefillScheduler:
    def __init__(self, allocator: Allocator, chunk_tokens: int, work_model: WorkModel) -> None:
        self._allocator = allocator
        self._chunk_tokens = chunk_tokens
        self._work_model = work_model
        # By request id. A request waits until it is in both; receivers keep decode's order.
        self._prompts: dict[int, Prompt] = {}
        self._receivers: dict[int, Receiver] = {}
        self._running: dict[int, _Job] = {}

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._prompts)

    def submit(self, request_id: int, prompt: Prompt) -> None:
        if request_id in self._prompts or request_id in self._running:
            prompt.on_end("the request id is in use")
        else:
            self._prompts[request_id] = prompt

    def attach(self, request_id: int, receiver: Receiver) -> None:
        if request_id in self._receivers or request_id in self._running:
            receiver.fail("the request id is in use")
        else:
            self._receivers[request_id] = receiver

    def abort(self, request_id: int, reason: str) -> None:
        prompt = self._prompts.pop(request_id, None)
        receiver = self._receivers.pop(request_id, None)
        if job := self._running.pop(request_id, None):
            self._allocator.release(job.lease)
            prompt, receiver = job.prompt, job.receiver
        if receiver is not None:
            receiver.fail(reason)
        if prompt is not None:
            prompt.on_end(reason)

    def next_chunks(self, work_limit: float = math.inf) -> list[Chunk]:
        """For each replica, at most `chunk_tokens` tokens and about `work_limit` work.

        Follow with `hand_over`.
        """
        self._admit()
        ready = defaultdict(list)
        for job in self._running.values():
            if job.receiver.has_room():
                ready[job.lease.replica].append(job)
        return [chunk for jobs in ready.values() for chunk in self._share_step(jobs, work_limit)]

    def _share_step(self, ready: list[_Job], work_limit: float) -> list[Chunk]:
        counts = dict.fromkeys(ready, 0)
        tokens_left, work_left = self._chunk_tokens, work_limit

        def give(job: _Job, share: float, at_least: int) -> None:
            nonlocal tokens_left, work_left
            start = job.computed + counts[job]
            wanted = min(job.remaining - counts[job], int(tokens_left * share))
            count = max(at_least, self._work_model.tokens_within(start, wanted, work_left * share))
            counts[job] += count
            tokens_left -= count
            work_left = max(0, work_left - self._work_model.work(start, count))

        give(ready[0], _OLDEST_SHARE, at_least=1)
        for job in sorted(ready, key=lambda job: job.remaining):
            if not tokens_left or work_left < 1:
                break
            give(job, 1, at_least=0)
        return [
            Chunk(
                job.request_id,
                job.lease,
                job.computed,
                job.prompt.token_ids[job.computed : job.computed + count],
            )
            for job, count in counts.items()
            if count
        ]

    def hand_over(self, chunks: list[Chunk]) -> None:
        """Call once the chunks' computation is queued, before anything else changes."""
        for chunk in chunks:
            job = self._running[chunk.request_id]
            job.computed = chunk.end
            job.receiver.send(job.lease, chunk.start, chunk.end)
            if not job.remaining:
                del self._running[chunk.request_id]
                self._allocator.release(job.lease)
                job.prompt.on_end(None)

    def _admit(self) -> None:
        """Leases a whole prompt at once, so that a started request can always finish."""
        for request_id, receiver in list(self._receivers.items()):
            if (prompt := self._prompts.get(request_id)) is None:
                continue
            if receiver.tokens != len(prompt.token_ids):
                self.abort(request_id, "decode and the gateway disagree on the prompt's length")
                continue
            if receiver.lent is not None:
                lease: Lease | None = self._allocator.share(receiver.lent, ROLE)
            else:
                lease = self._allocator.lease(ROLE, receiver.tokens)
            if lease is None:
                return  # Later requests must not take the pages that this one waits for.
            del self._prompts[request_id], self._receivers[request_id]
            self._running[request_id] = _Job(request_id, prompt, receiver, lease)
