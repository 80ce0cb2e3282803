"""Admits requests, picks each step's rows, and preempts when pages run out."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from twinserve_decode.request import DecodeRequest, Ending, Output
from twinserve_engine.cache.allocator import Allocator, Lease
from twinserve_engine.tokens import ScoredToken
from twinserve_engine.transport.interface import Fetch, Transport

ROLE = "decode"
# Replicas step together, at the pace of the fullest. For its cached prefix, a request may join one
# that has up to a quarter and four more requests than the least busy.
_BUSIER_FACTOR, _BUSIER_REQUESTS = 1.25, 4


@dataclass(eq=False, slots=True)
class _Active:
    request: DecodeRequest
    lease: Lease
    # Of the token that the next step feeds. It runs ahead of the outputs while a step is queued.
    position: int
    # That of the step which samples its last token.
    last_position: int
    fetching: bool
    sampled: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Row:
    request: DecodeRequest
    lease: Lease
    position: int


class DecodeScheduler:
    def __init__(self, allocator: Allocator, transport: Transport) -> None:
        self._allocator = allocator
        self._transport = transport
        self._waiting: OrderedDict[int, DecodeRequest] = OrderedDict()
        self._active: dict[int, _Active] = {}  # Oldest first.
        self._fetching = 0
        self.preemptions = 0

    @property
    def running(self) -> int:
        return len(self._active) - self._fetching

    @property
    def waiting(self) -> int:
        """For memory, or for prefill."""
        return len(self._waiting) + self._fetching

    def add(self, request: DecodeRequest) -> None:
        request_id = request.request_id
        if request_id in self._waiting or request_id in self._active:
            request.deliver([Output(request_id, ending=Ending.FAILED, error="the id is in use")])
            return
        self._waiting[request_id] = request
        if len(request.token_ids) > request.prompt_length:  # Its client is mid-stream.
            self._waiting.move_to_end(request_id, last=False)

    def cancel(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if active := self._active.get(request_id):
            self._remove(active)

    def cancel_all(self, deliver: Callable[[list[Output]], object]) -> None:
        """Drops every request of one gateway."""
        for request in [*self._waiting.values(), *(a.request for a in self._active.values())]:
            if request.deliver == deliver:
                self.cancel(request.request_id)

    def next_rows(self) -> list[Row]:
        """May be called again before `complete`: a row's next token stays on the device."""
        self._admit()
        rows = []
        page_size = self._allocator.page_size
        for active in list(self._active.values()):
            lease, position = active.lease, active.position
            if active.fetching or lease.released or position > active.last_position:
                continue
            if (shaper := active.request.shaper) is not None:
                if not shaper.is_ready:
                    continue
                if shaper.error:
                    self._end(active, Ending.INVALID, shaper.error)
                    continue
            if position < len(lease.pages) * page_size or self._make_room(active):
                rows.append(Row(active.request, lease, position))
                active.position += 1
        return rows

    def complete(self, rows: Sequence[Row], tokens: Sequence[ScoredToken]) -> None:
        outputs = defaultdict(list)
        for row, token in zip(rows, tokens, strict=True):
            if row.lease.released:  # It ended while this step was queued.
                continue
            request, position = row.request, row.position
            active = self._active[request.request_id]
            active.sampled.append(token.token_id)
            if request.shaper is not None:
                request.shaper.accept(token.token_id)
                if request.shaper.error:
                    self._end(active, Ending.INVALID, request.shaper.error)
                    continue
            ending = None
            if token.token_id in request.stop_token_ids:
                ending = Ending.STOP
            elif position == active.last_position:
                ending = Ending.LENGTH
            if ending is not None:
                self._remove(active)
            outputs[request.deliver].append(Output(request.request_id, position + 1, token, ending))
        for deliver, batch in outputs.items():
            deliver(batch)

    def _admit(self) -> None:
        # No more than can be admitted, as copying a long queue at every step would be slow.
        for request in list(islice(self._waiting.values(), self._allocator.free_slots)):
            known = len(request.token_ids)
            replicas = self._allocator.replicas_with_room(known, leave_room_to_grow=True)
            if not replicas:
                return
            if (replica := self._choose_replica(request, replicas)) is None:
                continue
            lease = self._allocator.lease(ROLE, known, replica)
            del self._waiting[request.request_id]
            active = _Active(
                request, lease, known - 1, request.final_length - 2, fetching=known > 1
            )
            self._active[request.request_id] = active
            if active.fetching:
                self._fetching += 1
                on_end = partial(self._end_fetch, active)
                self._transport.start(
                    Fetch(request.request_id, request.prefill_address, known - 1, lease, on_end)
                )

    def _choose_replica(self, request: DecodeRequest, replicas: list[int]) -> int | None:
        """`replicas` has the least busy first. None if the choice must wait for the prompt."""
        if len(replicas) == 1 or len(request.token_ids) == 1:
            return replicas[0]
        busy = self._allocator.slots_in_use
        most = busy(replicas[0]) * _BUSIER_FACTOR + _BUSIER_REQUESTS
        cached = {}
        for replica in (replica for replica in replicas if busy(replica) <= most):
            if (tokens := self._transport.cached_tokens(request.request_id, replica)) is None:
                return None
            cached[replica] = tokens
        return max(cached, key=cached.__getitem__)

    def _end_fetch(self, active: _Active, error: str | None) -> None:
        active.fetching = False
        self._fetching -= 1
        if error is not None:
            self._end(active, Ending.FAILED, error)

    def _make_room(self, active: _Active) -> bool:
        """A replica's oldest request is never the victim: alone, any request fits."""
        replica = active.lease.replica
        while not self._allocator.grow(active.lease, active.position + 1):
            newest = next(a for a in reversed(self._active.values()) if a.lease.replica == replica)
            self.preemptions += 1
            self._end(newest, Ending.PREEMPTED)
            if newest is active:
                return False
        return True

    def _end(self, active: _Active, ending: Ending, error: str = "") -> None:
        self._remove(active)
        active.request.deliver([Output(active.request.request_id, ending=ending, error=error)])

    def _remove(self, active: _Active) -> None:
        del self._active[active.request.request_id]
        if active.sampled:  # The last has not been fed.
            self._transport.offer(active.lease, [*active.request.token_ids, *active.sampled[:-1]])
        self._allocator.release(active.lease)
        if active.fetching:
            self._fetching -= 1
            self._transport.cancel(active.request.request_id)
