import asyncio
import math
import select
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import MODEL, PATIENCE_S, Stack, events, eventually
from tests.gateway.vocabularies import write_sentencepiece
from twinserve.v1.inference_pb2 import GenerateRequest
from twinserve_common.errors import StartupError
from twinserve_gateway import lane
from twinserve_gateway.planner import Planner
from twinserve_gateway.workers import LEAST_WINDOW


def test_with_no_workers_the_model_is_listed_and_requests_wait(bare_model):
    with Stack(bare_model, ScriptedWorker(), start=False) as stack, ThreadPoolExecutor() as clients:
        assert [model.id for model in stack.openai.models.list()] == [MODEL]
        assert stack.http.get("/health").status_code == 503
        assert stack.http.get("/health/live").status_code == 200
        call = stack.grpc.Generate(GenerateRequest(prompt_token_ids=[5]), timeout=0.2)
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        eventually(lambda: stack.queued() == 0)
        reply = clients.submit(stack.complete)
        eventually(lambda: stack.queued() == 1)
        stack.enlist(stack.worker)
        assert reply.result().status_code == stack.http.get("/health").status_code == 200


def test_each_choice_holds_a_place_in_the_queue_until_its_client_leaves(bare_model, caplog):
    settings = {"max_queued_requests": 4, "worker_wait_timeout": 10 * PATIENCE_S}
    with Stack(bare_model, ScriptedWorker(), start=False, **settings) as stack:
        with stack.send_raw(b'{"prompt": [[5], [6]], "n": 3}'):
            eventually(stack.queued)
            assert stack.queued() == 6 and stack.complete().status_code == 429
        eventually(lambda: stack.queued() == 0)
        stack.enlist(stack.worker)
        assert stack.complete(n=5).status_code == 200 and len(stack.worker.adds) == 5
    assert "ERROR" not in caplog.text


def test_the_wait_for_a_missing_tier_ends_in_503(bare_model):
    with Stack(bare_model, ScriptedWorker(["decode"]), worker_wait_timeout=0.1) as stack:
        response = stack.complete(stream=True)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert "there is no prefill worker; waited 0.1 s" in response.text


def test_probes_are_answered_while_a_long_prompt_is_tokenised(stack, monkeypatch):
    started, release, plan = threading.Event(), threading.Event(), Planner.plan

    def slow_plan(*arguments):
        started.set()
        assert release.wait(PATIENCE_S)
        return plan(*arguments)

    monkeypatch.setattr(Planner, "plan", slow_plan)
    with ThreadPoolExecutor() as clients:
        reply = clients.submit(stack.complete, prompt="word " * 10**6)
        assert started.wait(PATIENCE_S)
        assert stack.http.get("/health").status_code == 200 and stack.queued() == 1
        release.set()
        assert reply.result().status_code == 400


def test_a_crowd_of_connections_is_answered_in_a_few_turns_of_the_loop(split):
    async def answered_after(turns):
        with ExitStack() as crowd:
            sockets = [crowd.enter_context(split.send_raw(b"{")) for _ in range(100)]
            for _ in range(turns):
                await asyncio.sleep(0)
            return len(select.select(sockets, [], [], 0)[0])

    assert split.run(answered_after(turns=30)) == 100


def test_a_burst_fills_the_queue_and_the_rest_get_429(bare_model):
    worker = ScriptedWorker()
    with Stack(bare_model, worker, max_queued_requests=3) as stack:
        worker.stall_at = 1
        with stack.stream() as streaming, ExitStack() as burst:
            lines = streaming.iter_lines()
            next(lines)  # It has left the queue.
            worker.stall_at, body = 0, b'{"prompt": [5, 6], "stream": true}'
            sockets = [burst.enter_context(stack.send_raw(body)) for _ in range(20)]
            assert sorted(each.recv(12)[-3:] for each in sockets) == [b"200"] * 3 + [b"429"] * 17
            assert stack.complete().headers["retry-after"] == "1"
            call = stack.grpc.Generate(GenerateRequest(prompt_token_ids=[5]))
            assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert ("grpc-retry-pushback-ms", "1000") in call.trailing_metadata()
        eventually(lambda: stack.queued() == 0)
        assert stack.complete(max_tokens=0).status_code == 400 and stack.queued() == 0


def test_workers_get_a_window_of_the_queue_and_a_batch_is_served_whole(split):
    _, decode = split.workers
    decode.hold_outputs = True
    with split.stream(prompt=[[5]] * 10, n=10, max_tokens=1) as response:
        eventually(lambda: len(decode.adds) >= LEAST_WINDOW)
        split.wait_until_heard()
        assert (len(decode.adds), split.queued()) == (LEAST_WINDOW, 100)
        decode.hold_outputs = False
        assert len(events(response.iter_lines())) == 100


def test_a_short_prompt_is_not_held_behind_long_ones(split):
    _, decode = split.workers
    decode.hold_outputs = True
    with split.stream(prompt=[5] * 256, n=LEAST_WINDOW + 1, max_tokens=1) as long:
        eventually(lambda: len(decode.adds) >= LEAST_WINDOW)
        with split.stream(prompt=[5], max_tokens=1) as short:
            eventually(lambda: len(decode.adds) > LEAST_WINDOW)
            assert decode.adds[LEAST_WINDOW].prompt_length == 1
            decode.hold_outputs = False
            assert events(short.iter_lines()) and events(long.iter_lines())


@pytest.mark.parametrize(
    ("standing_s", "order"), [(math.inf, [0, 1, 2, 3, 4, 6, 7]), (0, [0, 7, 6, 1, 4, 3, 2])]
)
def test_a_standing_queue_serves_the_newest_first_but_not_only(monkeypatch, standing_s, order):
    monkeypatch.setattr(lane, "STANDING_S", standing_s)
    queue, served = lane.Lane(window=lambda: 1), []

    async def request():
        task = asyncio.current_task()
        try:
            await queue.wait_for_turn(task)
            served.append(int(task.get_name()))
            await asyncio.sleep(0)
        finally:
            queue.leave(task)

    async def crowd():
        tasks = [asyncio.create_task(request(), name=str(number)) for number in range(8)]
        await asyncio.sleep(0)
        tasks[5].cancel()
        await asyncio.wait(tasks, timeout=PATIENCE_S)

    asyncio.run(crowd())
    assert served == order


def test_the_window_narrows_only_while_clients_abandon_more_than_they_finish():
    queue, running = lane.Lane(window=lambda: 16), []

    async def request():
        await queue.wait_for_turn(task := asyncio.current_task())
        running.append(task)

    async def running_after(count, has_finished, request=None):
        for _ in range(count):
            if has_finished:
                queue.note_finished()
            else:
                queue.note_abandoned(running[-1], request or running[-1])
            queue.leave(running.pop())
            await asyncio.sleep(0)
        return len(running)

    async def crowd():
        tasks = [asyncio.create_task(request()) for _ in range(200)]
        await asyncio.sleep(0)
        assert await running_after(5, has_finished=True) == 16
        assert await running_after(10, has_finished=False, request=tasks[0]) == 15
        assert await running_after(30, has_finished=False) == 1
        assert await running_after(20, has_finished=True) == 16
        assert not all(task.done() for task in tasks)

    asyncio.run(crowd())


def test_the_expert_record_needs_only_one_tier_that_records(split):
    prefill, decode = split.workers

    def dump():
        return split.http.get("/dump_expert_distribution_record")

    assert dump().status_code == 400
    decode.records_experts = True
    assert [entry["roles"] for entry in dump().json()["data"]] == [["decode"]]
    split.run(prefill.stop())
    eventually(lambda: split.http.get("/health").status_code == 503)
    assert split.http.post("/start_expert_distribution_record").json()["workers"] == 1


def test_a_draining_gateway_finishes_what_it_has_and_takes_no_more(split):
    _, decode = split.workers
    decode.hold_outputs = True
    with split.stream() as response, ThreadPoolExecutor() as threads:
        draining = threads.submit(split.run, split.gateway.drain())
        eventually(lambda: split.http.get("/health").status_code == 503)
        assert split.http.get("/health/live").status_code == 200
        assert split.complete().status_code == 503 and not draining.done()
        decode.hold_outputs = False
        draining.result()
        split.run(split.gateway.stop())
        assert events(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("name", ["port", "grpc_port"])
def test_a_taken_port_is_reported(split, bare_model, name):
    port = getattr(split.gateway, name)
    with pytest.raises(StartupError, match=f"cannot listen .*:{port}"):
        split.make_gateway(bare_model, **{name: port})


def test_stopping_without_starting_frees_the_ports(split, bare_model):
    first = split.make_gateway(bare_model)
    split.run(first.stop())
    split.run(split.make_gateway(bare_model, first.port, first.grpc_port).stop())


def test_stopping_ends_open_requests_with_an_error(split, caplog):
    _, decode = split.workers
    decode.stall_at = 0
    call = split.grpc.Generate(GenerateRequest(prompt_token_ids=[5]))
    with split.send_raw(b"{", content_length=99), split.stream() as response:
        eventually(lambda: len(decode.decoding) == 2)
        split.run(split.gateway.stop())
        (event,) = events(response.iter_lines())
    assert event["error"]["message"] == call.details() == "the server is shutting down"
    assert call.code() == grpc.StatusCode.UNAVAILABLE
    split.wait_until_idle()
    assert [record.fields["outcome"] for record in caplog.records] == ["unavailable"] * 2


def test_a_gateway_is_silent_and_leaves_torch_and_signals_alone(tmp_path):
    program = """
import asyncio, signal, sys, uvloop
from twinserve_common.settings import GatewaySettings
from twinserve_gateway.server import Gateway

async def main():
    gateway = await Gateway.open(GatewaySettings(sys.argv[1], port=0, grpc_port=0))
    await asyncio.sleep(0.05)
    assert gateway.can_chat and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    await gateway.stop()

uvloop.run(main())
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", program, str(write_sentencepiece(tmp_path))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
