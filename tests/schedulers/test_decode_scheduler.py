from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.schedulers.states import States
from twinserve_common.prefixes import prefix_digests
from twinserve_decode.request import DecodeRequest, Ending, TokenChoice
from twinserve_decode.scheduler import DecodeScheduler
from twinserve_engine.cache.allocator import Allocator
from twinserve_engine.tokens import ScoredToken
from twinserve_engine.transport.local import LocalTransport
from twinserve_prefill.pacing import WorkModel
from twinserve_prefill.prefix_cache import PrefixCache
from twinserve_prefill.scheduler import PrefillScheduler, Prompt


class Tiers:
    """Both schedulers on one allocator, with a gateway that resumes preempted requests."""

    def __init__(self, pages, slots, snapshot_pages=0, most_cached=100, replicas=1):
        self.allocator = Allocator(pages, slots, page_size=4, replicas=replicas)
        cache = PrefixCache(self.allocator, States(snapshot_pages), most_cached)
        self.prefill = PrefillScheduler(self.allocator, cache, 8, WorkModel())
        self.decode = DecodeScheduler(self.allocator, LocalTransport(self.prefill))
        self.open, self.outputs, self.preempted, self.queued_rows = {}, [], [], []
        self.next_id = 0

    def add(self, prompt_length, max_tokens, generated=0, stop=()):
        self.next_id += 1
        tokens = [0] * (prompt_length + generated)
        self.open[self.next_id] = [prompt_length, max_tokens, generated]
        if len(tokens) > 1:
            digests = prefix_digests(tokens[:-2], bytes(max_tokens % 3), 4)
            self.last_prompt = prompt = Prompt(
                tokens[:-1], lambda error: None, digests, [prompt_length]
            )
            self.prefill.submit(self.next_id, prompt)
        self.decode.add(
            DecodeRequest(
                self.next_id,
                tokens,
                prompt_length,
                max_tokens,
                frozenset(stop),
                TokenChoice(),
                "",
                self.outputs.extend,
            )
        )

    def cancel(self, request_id):
        del self.open[request_id]
        self.decode.cancel(request_id)
        self.prefill.abort(request_id, "cancelled")

    def turn(self):
        """As on a GPU, a step is scheduled before the one before it is complete."""
        rows = self.decode.next_rows()
        held = [(row.lease.replica, page) for row in rows for page in row.lease.pages]
        written = [(row.lease.replica, row.lease.pages[row.position // 4]) for row in rows]
        assert all(page for _, page in held) and self.allocator.free_pages >= 0
        assert all(held.count(page) == 1 for page in written)
        self.decode.complete(self.queued_rows, [ScoredToken(7, 0.0)] * len(self.queued_rows))
        self.queued_rows = rows
        self.prefill.hand_over(self.prefill.next_chunks())
        outputs = list(self.outputs)
        self.outputs.clear()
        for output in outputs:
            state = self.open[output.request_id]
            if output.ending is Ending.PREEMPTED:
                self.preempted.append(output.request_id)
                self.add(*state)
            else:
                assert output.position == state[0] + state[2]
                state[2] += 1
                assert (output.ending is Ending.LENGTH) == (state[2] == state[1])
            if output.ending is not None:
                del self.open[output.request_id]
        return outputs

    def finish(self):
        for _ in range(3000):
            if not self.open:
                return
            self.turn()
        raise AssertionError("requests are stuck")


requests = st.tuples(st.integers(1, 20), st.integers(1, 20))
events = st.lists(requests | st.just("turn") | st.integers(0, 10), max_size=60)


@given(events, st.integers(10, 16), st.integers(1, 5), st.integers(0, 3), st.integers(0, 16))
@settings(derandomize=True, deadline=None, max_examples=200)
def test_every_request_ends_and_nothing_leaks(events, pages, slots, snapshot_pages, most_cached):
    tiers = Tiers(pages, slots, snapshot_pages, most_cached)
    for event in events:
        if isinstance(event, tuple):
            tiers.add(*event)
        elif isinstance(event, int) and event < len(tiers.open):
            tiers.cancel(list(tiers.open)[event])
        else:
            tiers.turn()
    tiers.finish()
    allocator = tiers.allocator
    assert (allocator.free_pages, allocator.free_slots) == (pages, slots)
    assert allocator.pages_held.total() == allocator.slots_held.total() == 0
    assert tiers.decode.waiting == tiers.decode.running == 0
    assert tiers.prefill.waiting == tiers.prefill.running == 0


def test_the_newest_request_is_preempted_and_the_oldest_never():
    tiers = Tiers(pages=10, slots=4)
    for _ in range(3):
        tiers.add(4, 36)
    tiers.finish()
    assert tiers.preempted[0] == 3 and 1 not in tiers.preempted


def test_a_stop_token_ends_the_request_and_the_extra_step_is_dropped():
    tiers = Tiers(pages=10, slots=4)
    tiers.add(1, 30, stop=[7])
    outputs = [output for _ in range(5) for output in tiers.turn()]
    assert [(output.position, output.ending) for output in outputs] == [(1, Ending.STOP)]


def test_the_end_of_a_gateways_stream_frees_its_requests():
    tiers = Tiers(pages=10, slots=2)
    for length in 2, 30, 5:
        tiers.add(length, 5)
    tiers.turn()
    tiers.decode.cancel_all(tiers.outputs.extend)
    assert (tiers.allocator.free_pages, tiers.decode.waiting, tiers.decode.running) == (10, 0, 0)


def test_a_request_joins_the_replica_that_has_its_prefix_unless_that_is_much_busier():
    tiers, cached = Tiers(pages=200, slots=16, replicas=2), []
    for _ in range(6):
        tiers.add(6, 99)
        tiers.turn()
        cached.append(tiers.last_prompt.cached_tokens)
    assert cached == [0, 4, 4, 4, 4, 0]


def test_the_choice_of_a_replica_waits_for_a_late_prompt_and_holds_up_no_other():
    tiers = Tiers(pages=200, slots=16, replicas=2)
    tiers.add(6, 99)
    tiers.turn()
    with mock.patch.object(tiers.prefill, "submit") as late:
        tiers.add(6, 99)
    tiers.add(1, 99)
    tiers.turn()
    assert (tiers.decode.running, tiers.decode.waiting) == (2, 1)
    tiers.prefill.submit(*late.call_args.args)
    tiers.turn()
    assert tiers.last_prompt.cached_tokens == 4
