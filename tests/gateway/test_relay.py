"""What the workers see, and what the client sees when they misbehave."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import orjson
import pytest

from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import Stack, events, eventually
from twinserve.v1.inference_pb2 import GenerateRequest
from twinserve.v1.worker_pb2 import AddRequest, DescribeResponse
from twinserve_gateway.attempt import MAX_UNREAD_TOKENS


def test_prefill_gets_every_token_but_the_last(split):
    prefill, decode = split.workers
    prefill.hold_runs, decode.stall_at = True, 0
    with split.stream():
        eventually(lambda: prefill.runs and decode.adds)
    (run,), (add,) = prefill.runs, decode.adds
    assert (run.token_ids, add.token_ids, add.prompt_length) == ([5, 6], [5, 6, 7], 3)
    assert (add.request_id, add.prefill_address) == (run.request_id, prefill.address)


def test_messages_past_grpcs_default_limit_arrive(bare_model):
    with Stack(bare_model, worker := ScriptedWorker(context_length=2 * 10**6)) as stack:
        request = GenerateRequest(prompt_token_ids=[40000] * 1_500_000)
        assert list(stack.grpc.Generate(request))[-1].usage.completion_tokens == 16
    assert worker.adds[0].ByteSize() > 4 << 20


def test_waiting_requests_leave_in_one_message_without_those_already_cancelled(split):
    _, decode = split.workers

    async def add_many_and_cancel_half():
        (link,) = (each for each in await split.gateway.pool.describe() if each.id == decode.id)
        for request_id in range(100):
            link.decode_stream().add(AddRequest(request_id=request_id), lambda output: None)
        for request_id in range(50):
            link.decode_stream().cancel(request_id)

    split.run(add_many_and_cancel_half())
    eventually(lambda: len(decode.adds) >= 50)
    assert ([add.request_id for add in decode.adds], decode.commands) == ([*range(50, 100)], 1)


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
        stack.http.get("/v1/workers")  # Its reply follows the Run's on the same connection.
        worker.run_error, worker.hold_outputs = None, False
        assert events(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"


def test_preemptions_cost_no_retry(stack):
    stack.worker.preempt_at = set(range(12))
    assert stack.complete().json()["usage"]["completion_tokens"] == 16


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
    assert last["error"]["message"] == "gave up after 4 attempts: scripted failure"
    assert len(stack.worker.adds) == 4
    stack.wait_until_idle()


def test_retries_of_many_choices_reach_one_more_worker_each(bare_model):
    first, *others = workers = [ScriptedWorker() for _ in range(8)]
    first.hold_outputs = True
    for worker in workers:
        worker.fail_at = 0
    with Stack(bare_model, *workers, start=False) as stack:
        stack.enlist(first)
        with stack.stream(n=4) as response:
            eventually(lambda: len(first.decoding) == 4)
            stack.enlist(*workers)
            stack.run(first.stop())
            (event,) = events(response.iter_lines())
    assert "gave up after 4 attempts" in event["error"]["message"]
    assert sum(bool(worker.adds) for worker in others) == 3


def test_choices_that_lose_a_worker_together_spend_one_retry(bare_model):
    first, second = ScriptedWorker(), ScriptedWorker()
    first.stall_at = 0
    with Stack(bare_model, first, second) as stack, stack.stream(n=16, max_tokens=1) as response:
        eventually(lambda: len(first.decoding) > 4)
        stack.run(first.stop())
        reasons = [e["choices"][0]["finish_reason"] for e in events(response.iter_lines())]
    assert reasons == ["length"] * 16


def test_losing_prefill_after_the_handoff_costs_nothing(split):
    prefill, decode = split.workers
    prefill.hold_runs, decode.stall_at = True, 1
    with split.stream() as response:
        lines = response.iter_lines()
        next(lines)
        split.run(prefill.stop())
        eventually(lambda: split.http.get("/health").status_code == 503)
        assert decode.decoding and len(decode.adds) == 1
        split.run(split.gateway.stop())
        (event,) = events(lines)
    assert event["error"]["message"] == "the server is shutting down"


@pytest.mark.parametrize("tier", [0, 1])
def test_a_request_waits_for_the_process_that_takes_a_dead_workers_port(split, tier):
    prefill, decode = split.workers
    prefill.hold_runs, decode.stall_at = True, 0
    victim = split.workers[tier]
    with split.stream() as response:
        eventually(lambda: prefill.open_runs and decode.decoding)
        split.run(victim.stop())
        split.wait_until_idle()
        prefill.reset()
        decode.reset()
        split.run(victim.start(victim.port))
        time.sleep(1)  # For the gateway to reconnect, and find a stranger.
        assert split.http.get("/health").status_code == 503 and not victim.runs + victim.adds
        split.enlist(*split.workers)
        assert events(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"


def test_moves_off_draining_workers_cost_no_retry(bare_model):
    workers = [ScriptedWorker() for _ in range(6)]
    with Stack(bare_model, *workers) as stack:
        for count, worker in enumerate(workers[:-1]):
            worker.stall_at, worker.script = count + 1, list(range(100, 116))
        workers[-1].script = list(range(100, 116))
        with stack.stream(logprobs=0) as response:
            for worker in workers[:-1]:
                eventually(lambda worker=worker: worker.decoding)
                worker.state = DescribeResponse.STATE_DRAINING
                stack.wait_until_heard()
                stack.run(worker.stop())
            tokens = [e["choices"][0]["logprobs"]["tokens"] for e in events(response.iter_lines())]
    assert tokens == [[f"token_id:{token}"] for token in range(100, 116)]


def test_other_weights_never_continue_a_reply(bare_model):
    first, other = ScriptedWorker(), ScriptedWorker()
    other.fingerprint, first.stall_at = "a fine-tune", 1
    with Stack(bare_model, first, other, worker_wait_timeout=0.1) as stack:
        with stack.stream() as response:
            next(lines := response.iter_lines())
            stack.run(first.stop())
            (event,) = events(lines)
        assert "no pair of workers can continue" in event["error"]["message"] and not other.adds
        assert stack.complete().status_code == 200


def test_a_reader_that_falls_behind_is_parked_and_loses_nothing(bare_model):
    worker, count = ScriptedWorker(context_length=10**5), 12 * MAX_UNREAD_TOKENS
    worker.script = list(range(100, 1100))
    fields = {"prompt": [5, 6], "max_tokens": count, "logprobs": 20}
    with Stack(bare_model, worker) as stack, stack.stream(**fields) as unread:
        eventually(lambda: worker.adds and worker.is_idle)
        assert stack.complete().status_code == 200
        chunks = events(unread.iter_lines())
    tokens = [chunk["choices"][0]["logprobs"]["tokens"][0] for chunk in chunks]
    assert tokens == [f"token_id:{100 + index % 1000}" for index in range(count)]
    assert sum(add.max_tokens == count for add in worker.adds) > 1


def test_a_worker_with_both_tiers_is_paired_with_itself(bare_model):
    with Stack(bare_model, ScriptedWorker(["prefill"]), both := ScriptedWorker()) as stack:
        stack.complete()
        assert both.adds[0].prefill_address == both.address


def test_concurrent_requests_share_one_stream(stack):
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda n: stack.complete(max_tokens=n).json(), range(1, 41)))
    assert [reply["usage"]["completion_tokens"] for reply in replies] == list(range(1, 41))
    assert stack.worker.streams_opened == 1
