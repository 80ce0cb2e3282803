"""What the workers see, and what the client sees when they misbehave."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import orjson
import pytest

from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import Stack, events, eventually


def test_prefill_gets_every_token_but_the_last(split):
    prefill, decode = split.workers
    prefill.hold_runs, decode.stall_at = True, 0
    with split.stream():
        eventually(lambda: prefill.runs and decode.adds)
    (run,), (add,) = prefill.runs, decode.adds
    assert (run.token_ids, add.token_ids, add.prompt_length) == ([5, 6], [5, 6, 7], 3)
    assert (add.request_id, add.prefill_address) == (run.request_id, prefill.address)


def test_one_token_needs_no_prefill(stack):
    assert stack.complete(prompt=[5]).status_code == 200
    assert (stack.worker.runs, stack.worker.adds[0].prefill_address) == ([], "")


def test_preemption_is_invisible(stack, say):
    tokens = say("안녕하세요, one two three")
    calm = stack.complete(prompt=[5], max_tokens=99, logprobs=1).json()
    stack.worker.adds.clear()
    stack.worker.preempt_at = {0, 1, 7}
    preempted = stack.complete(prompt=[5], max_tokens=99, logprobs=1).json()
    assert (preempted["choices"], preempted["usage"]) == (calm["choices"], calm["usage"])
    adds = stack.worker.adds
    assert [add.token_ids for add in adds] == [[5, *tokens[:count]] for count in (0, 0, 1, 7)]
    assert [bool(add.prefill_address) for add in adds] == [False, False, True, True]
    assert len({add.request_id for add in adds}) == 4
    assert len({(add.choice.seed, add.prompt_length, add.max_tokens) for add in adds}) == 1


def test_a_run_that_preemption_aborted_is_no_failure(stack):
    worker = stack.worker
    worker.run_error, worker.preempt_at, worker.hold_outputs = grpc.StatusCode.ABORTED, {0}, True
    with stack.stream() as response:
        eventually(lambda: worker.runs and not worker.open_runs)
        stack.http.get("/health")  # Its reply follows the Run's on the same connection.
        worker.run_error, worker.hold_outputs = None, False
        assert events(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stall_at", [0, 2])
def test_a_disconnect_frees_both_tiers(stack, stream, stall_at):
    stack.worker.stall_at, stack.worker.hold_runs = stall_at, True
    with stack.send_raw(orjson.dumps({"prompt": [5, 6], "stream": stream})):
        eventually(lambda: stack.worker.open_runs and stack.worker.decoding)
    stack.wait_until_idle()


def test_a_stop_string_frees_both_tiers(stack, say):
    say("one two three")
    stack.worker.stall_at, stack.worker.hold_runs = 3, True
    assert stack.complete(stop="two").json()["usage"]["completion_tokens"] == 2
    stack.wait_until_idle()


def test_a_failed_run_cancels_decode(stack):
    stack.worker.stall_at, stack.worker.run_error = 0, grpc.StatusCode.INTERNAL
    response = stack.complete()
    assert (response.status_code, response.json()["error"]["type"]) == (503, "server_error")
    assert "scripted refusal" in response.text
    stack.wait_until_idle()


def test_a_failed_decode_cancels_the_run_and_ends_the_stream_with_an_error(stack):
    stack.worker.fail_at, stack.worker.hold_runs = 4, True
    with stack.stream(logprobs=0) as response:
        *chunks, last = events(response.iter_lines())
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 4
    assert last["error"]["message"] == "scripted failure"
    stack.wait_until_idle()


def test_losing_prefill_after_the_handoff_costs_nothing(split):
    prefill, decode = split.workers
    prefill.hold_runs, decode.stall_at = True, 1
    with split.stream() as response:
        lines = response.iter_lines()
        next(lines)
        split.run(prefill.stop())
        assert split.http.get("/health").status_code == 503
        split.run(split.gateway.stop())
        (event,) = events(lines)
    assert event["error"]["message"] == "the server is shutting down"


@pytest.mark.parametrize("tier", [0, 1])
def test_a_dead_worker_is_an_error_until_it_is_back(split, tier):
    prefill, decode = split.workers
    prefill.hold_runs, decode.stall_at = True, 0
    victim = split.workers[tier]
    with split.stream() as response:
        eventually(lambda: prefill.open_runs and decode.decoding)
        split.run(victim.stop())
        (event,) = events(response.iter_lines())
    assert victim.roles[0] in event["error"]["message"]
    split.wait_until_idle()
    assert split.complete().status_code == split.http.get("/health").status_code == 503
    assert len(split.http.get("/v1/workers").json()["data"]) == 1

    prefill.reset()
    decode.reset()
    split.run(victim.start(victim.port))
    eventually(lambda: split.http.get("/health").status_code == 200)
    assert split.complete().status_code == 200


def test_load_spreads_and_avoids_the_dead(bare_model):
    workers = [ScriptedWorker([role]) for role in ("prefill", "decode") * 2]
    workers[2].context_length = 100
    with Stack(bare_model, *workers) as stack:
        assert stack.complete(max_tokens=98).status_code == 400
        for worker in workers:
            worker.hold_runs, worker.stall_at = True, 1
        with ExitStack() as streams:
            for _ in range(4):
                streams.enter_context(stack.stream())
            eventually(lambda: [len(w.open_runs) + len(w.decoding) for w in workers] == [2] * 4)
        stack.wait_until_idle()
        for worker in workers[:2]:
            stack.run(worker.stop())
        assert stack.http.get("/health").status_code == 200
        assert stack.complete(max_tokens=1).status_code == 200


def test_a_worker_with_both_tiers_is_paired_with_itself(bare_model):
    with Stack(bare_model, ScriptedWorker(["prefill"]), both := ScriptedWorker()) as stack:
        stack.complete()
        assert both.adds[0].prefill_address == both.address


def test_concurrent_requests_share_one_stream(stack):
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda n: stack.complete(max_tokens=n).json(), range(1, 41)))
    assert [reply["usage"]["completion_tokens"] for reply in replies] == list(range(1, 41))
    assert stack.worker.streams_opened == 1
