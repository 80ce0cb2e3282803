import pytest

from tests.schedulers.states import States
from twinserve_engine.cache.allocator import Allocator
from twinserve_prefill.pacing import Pacer, WorkModel
from twinserve_prefill.prefix_cache import PrefixCache
from twinserve_prefill.scheduler import PrefillScheduler, Prompt


class Remote:
    lent = None

    def __init__(self, tokens):
        self.tokens, self.room, self.sent, self.failure, self.ends = tokens, True, [], None, []

    def has_room(self):
        return self.room

    def send(self, lease, start, end):
        self.sent.append((start, end))

    def fail(self, reason):
        self.failure = reason


def make(pages=100, chunk=16, doubling_position=1e18):
    allocator = Allocator(pages, 8, page_size=4)
    cache = PrefixCache(allocator, States(), pages)
    return PrefillScheduler(allocator, cache, chunk, WorkModel(doubling_position)), allocator


def add(scheduler, request_id, length):
    remote = Remote(length)
    scheduler.submit(request_id, Prompt(range(length), remote.ends.append))
    scheduler.attach(request_id, remote)
    return remote


def step(scheduler, *work_limit):
    chunks = scheduler.next_chunks(*work_limit)
    for prompt in scheduler.hand_over(chunks):
        prompt.on_end(None)
    return {chunk.request_id: len(chunk.token_ids) for chunk in chunks}


def test_prompts_are_packed_up_to_the_budget():
    scheduler, allocator = make()
    remotes = [add(scheduler, index, 7) for index in range(3)]
    assert step(scheduler) == {0: 7, 1: 7, 2: 2}
    assert step(scheduler) == {2: 5}
    assert remotes[2].sent == [(0, 2), (2, 7)]
    assert [remote.ends for remote in remotes] == [[None]] * 3
    assert allocator.free_pages == 100


def test_short_prompts_overtake_a_long_one_without_starving_it():
    scheduler, _ = make()
    long = add(scheduler, 0, 100)
    for index in range(1, 22):
        short = add(scheduler, index, 12)
        assert step(scheduler) == {0: 4, index: 12}
        assert short.ends == [None]
    assert step(scheduler) == {0: 16}
    assert long.ends == [None]


def test_nothing_is_leased_before_the_fetch_arrives():
    scheduler, allocator = make()
    scheduler.submit(0, Prompt(range(5), print))
    assert step(scheduler) == {}
    assert (allocator.free_pages, scheduler.waiting) == (100, 1)


def test_a_prompt_that_waits_for_pages_is_not_passed():
    scheduler, _ = make(pages=10)
    for index, length in enumerate([20, 36, 4]):
        add(scheduler, index, length)
    assert [step(scheduler) for _ in range(3)] == [{0: 16}, {0: 4}, {1: 12, 2: 4}]


def test_a_slow_receiver_holds_up_only_its_own_request():
    scheduler, _ = make()
    add(scheduler, 0, 30).room = False
    add(scheduler, 1, 30)
    assert step(scheduler) == {1: 16}


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_an_abort_frees_everything_and_tells_both_sides(steps):
    scheduler, allocator = make()
    remote = add(scheduler, 0, 40)
    for _ in range(steps):
        step(scheduler)
    scheduler.abort(0, "gone")
    assert (remote.failure, remote.ends, step(scheduler)) == ("gone", ["gone"], {})
    assert (allocator.free_pages, allocator.free_slots) == (100, 8)


def test_a_work_limit_takes_fewer_tokens_late_in_a_prompt():
    scheduler, _ = make(chunk=400, doubling_position=100)
    add(scheduler, 0, 400)
    counts = [step(scheduler, 50)[0] for _ in range(12)]
    assert counts[0] > 30 and counts[-1] < 16


def test_the_pacer_settles_just_under_its_time():
    pacer = Pacer(1.0)
    for rate in 200, 50, 400:
        for _ in range(6):
            pacer.record(pacer.work_limit, 0.1 + pacer.work_limit / rate)
        assert 0.1 + pacer.work_limit / rate == pytest.approx(1, abs=0.02)
