"""Which of two prefill and two decode workers a request goes to."""

from contextlib import ExitStack

import pytest

from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import Stack, eventually
from twinserve.v1.worker_pb2 import DescribeResponse


@pytest.fixture
def fleet(bare_model):
    roles = "prefill", "prefill", "decode", "decode"
    with Stack(bare_model, *(ScriptedWorker([role]) for role in roles)) as stack:
        yield stack


def served_by(stack, **fields):
    """The indexes of the workers that saw the request."""
    for worker in stack.workers:
        worker.runs, worker.adds = [], []
    assert stack.complete(max_tokens=1, **fields).status_code == 200
    return [index for index, worker in enumerate(stack.workers) if worker.runs or worker.adds]


def test_a_burst_spreads_before_any_worker_has_reported_it(fleet):
    for worker in fleet.workers:
        worker.hold_runs, worker.stall_at = True, 0
    with ExitStack() as streams:
        for _ in range(8):
            streams.enter_context(fleet.stream())
        eventually(lambda: [len(w.open_runs) + len(w.decoding) for w in fleet.workers] == [4] * 4)


def test_a_prefix_returns_to_its_worker_until_the_queue_there_outweighs_it(fleet):
    prompt = list(range(100, 400))
    home, _ = served_by(fleet, prompt=prompt)
    fleet.workers[home].other_load = {"queued_tokens": 200}
    fleet.wait_until_heard()
    assert served_by(fleet, prompt=[*prompt, 7, 8])[0] == home
    assert served_by(fleet, prompt=prompt, cache_salt="another")[0] != home
    fleet.workers[home].other_load = {"queued_tokens": 400}
    fleet.wait_until_heard()
    assert served_by(fleet, prompt=prompt)[0] != home


@pytest.mark.parametrize("load", [{"pages_in_use": 500}, {"waiting": 3}])
def test_decode_goes_where_pages_and_slots_are_free(fleet, load):
    for busy, free in (2, 3), (3, 2):
        fleet.workers[busy].other_load, fleet.workers[free].other_load = load, {}
        fleet.wait_until_heard()
        assert served_by(fleet)[1] == free


def test_only_workers_of_one_fingerprint_are_paired(fleet):
    fleet.workers[1].fingerprint = fleet.workers[2].fingerprint = "a fine-tune"
    fleet.wait_until_heard()
    assert all(served_by(fleet, prompt=[first] * 99) == [1, 2] for first in range(5, 15))
    fleet.workers[1].state = DescribeResponse.STATE_DRAINING
    fleet.wait_until_heard()
    assert served_by(fleet) == [0, 3]
    fleet.workers[3].state = DescribeResponse.STATE_STALLED
    fleet.wait_until_heard()
    assert "differ in their weights" in fleet.http.get("/health").text


def test_the_smallest_context_is_the_limit_and_the_dead_are_avoided(fleet):
    fleet.workers[3].context_length = 100
    fleet.wait_until_heard()
    assert fleet.complete(max_tokens=98).status_code == 400
    for dead in 0, 2:
        fleet.run(fleet.workers[dead].stop())
    assert served_by(fleet) == [1, 3]
