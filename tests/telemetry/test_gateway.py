"""The gateway's metrics, request ids and logs, in front of scripted workers."""

import json
import logging
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import httpx
import pytest

from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import Stack, eventually
from tests.gateway.vocabularies import write_bare_config
from tests.telemetry.support import KEY, SECRET_WORD, Scraped, collect_over_grpc
from twinserve.v1.inference_pb2 import GenerateRequest
from twinserve_common.errors import StartupError
from twinserve_common.settings import GatewaySettings, Logs
from twinserve_common.telemetry import logs
from twinserve_common.telemetry.histogram import Histogram
from twinserve_common.telemetry.metrics import Scrape
from twinserve_common.telemetry.tracing import Tracer
from twinserve_gateway.server import Gateway

DEMAND = [
    f"twinserve:gateway_{n}" for n in ("queued_prompt_tokens", "decode_demand", "open_streams")
]


@pytest.fixture
def model(tmp_path):
    return write_bare_config(tmp_path, eos_token_id=2)


@pytest.fixture
def stack(model, caplog):
    caplog.set_level(logging.INFO, "twinserve_gateway")
    with Stack(model, ScriptedWorker(["prefill"]), ScriptedWorker(["decode"])) as stack:
        yield stack


def scrape(stack):
    return Scraped(stack.http.get("/metrics"))


def demand(stack):
    return list(map(scrape(stack), DEMAND))


def logged(caplog, request_id):
    lines = (getattr(record, "fields", {}) for record in caplog.records)
    return [line for line in lines if line.get("request_id") == request_id]


def test_demand_rises_with_no_worker_and_then_follows_the_scarcer_resource(model):
    worker = ScriptedWorker(context_length=4096)
    worker.hold_outputs, worker.stall_at = True, 1
    with Stack(model, worker, start=False) as stack, ThreadPoolExecutor(1) as client:
        assert demand(stack) == [0, 0, 0]
        reply = client.submit(stack.complete, prompt=[5] * 3200, n=2, max_tokens=2)
        eventually(lambda: demand(stack) == [6400, 2 / 256, 1])
        assert scrape(stack)("twinserve:gateway_workers") == 0

        stack.enlist(worker)
        eventually(lambda: len(worker.adds) == 2)
        assert demand(stack) == [6400, 400 / 999, 1]
        worker.stall_at, worker.hold_outputs = None, False
        assert reply.result().status_code == 200
        eventually(lambda: demand(stack) == [0, 0, 0])

        worker.stall_at = 1
        with stack.stream(n=3):
            eventually(lambda: demand(stack) == [0, 3 / 8, 1])
        eventually(lambda: demand(stack) == [0, 0, 0])
        assert scrape(stack)("vllm:request_success_total", finished_reason="abort") == 3


def test_tokens_count_once_through_preemption_and_failover(stack, caplog):
    prefill, decode = stack.workers
    decode.preempt_at, prefill.hold_runs, decode.hold_outputs = {2}, True, True
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(stack.complete, max_tokens=7)
        eventually(lambda: prefill.runs)
        prefill.run_error, prefill.hold_runs = grpc.StatusCode.INTERNAL, False
        eventually(lambda: len(decode.adds) > 1)
        prefill.run_error, decode.hold_outputs = None, False
    request_id = reply.result().headers["x-request-id"]
    eventually(lambda: "outcome" in logged(caplog, request_id)[-1])
    *failures, line = logged(caplog, request_id)
    scraped = scrape(stack)
    assert scraped("twinserve:failovers_total", reason="prefill") == len(failures) > 0
    assert scraped("twinserve:failovers_total") == line["failovers"] == len(failures)
    assert scraped("vllm:prompt_tokens_total") == line["prompt_tokens"] == 3
    assert scraped("vllm:generation_tokens_total") == line["output_tokens"] == 7
    assert scraped("vllm:time_to_first_token_seconds_count") == 1
    assert scraped("vllm:inter_token_latency_seconds_count") == 6
    assert scraped("vllm:request_success_total", finished_reason="length") == 1


def test_errors_are_counted_by_reason_and_logged_without_the_clients_words(stack, caplog):
    assert SECRET_WORD in stack.complete(model=SECRET_WORD).text
    assert stack.grpc.Generate(GenerateRequest()).code() == grpc.StatusCode.INVALID_ARGUMENT
    stack.workers[1].fail_at = 1
    with stack.stream() as response:
        assert b"gave up" in response.read()
    eventually(lambda: demand(stack) == [0, 0, 0])
    scraped = scrape(stack)
    assert scraped("twinserve:requests_refused_total", reason="invalid") == 2
    assert scraped("twinserve:requests_refused_total", reason="unavailable") == 1
    assert scraped("vllm:request_success_total") == 0
    assert SECRET_WORD not in str([vars(record) for record in caplog.records])


def test_request_ids_are_made_safe_returned_and_logged(stack, caplog):
    body = {"prompt": [5], "max_tokens": 1}
    for given, kept in ("a-1", "a-1"), (b'x y"\xe9<', "x_y___"), ("z" * 999, "z" * 128):
        reply = stack.http.post("/v1/completions", json=body, headers={"X-Request-ID": given})
        assert reply.headers["x-request-id"] == kept
        eventually(lambda kept=kept: logged(caplog, kept))
    assert len({stack.http.get("/nowhere").headers["x-request-id"] for _ in range(2)}) == 2
    stack.workers[1].script = [2]
    for request in GenerateRequest(prompt_token_ids=[5]), GenerateRequest():
        call = stack.grpc.Generate(request, metadata=[("x-request-id", "over grpc")])
        with suppress(grpc.RpcError):
            list(call)
        assert ("x-request-id", "over_grpc") in call.trailing_metadata()
    assert [line["outcome"] for line in logged(caplog, "over_grpc")] == ["stop", "invalid"]


def test_only_the_metrics_port_needs_no_key(model, caplog):
    caplog.set_level(logging.INFO, "twinserve_common")
    with Stack(model, ScriptedWorker(), api_key=[KEY], metrics_port=0) as stack:
        (port,) = re.findall(r"metrics are at http://127.0.0.1:(\d+)", caplog.text)
        assert stack.http.get("/metrics").status_code == stack.complete().status_code == 401
        assert stack.grpc.Generate(GenerateRequest()).code() == grpc.StatusCode.UNAUTHENTICATED
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            scraped = Scraped(http.get("/metrics"))
            assert scraped("twinserve:requests_refused_total", reason="unauthenticated") == 3
            assert http.get("/status").status_code == 404
        with pytest.raises(StartupError, match=f"cannot listen for HTTP on 127.0.0.1:{port}"):
            stack.run(Gateway.open(GatewaySettings(str(model), port=0, metrics_port=int(port))))
    socket.create_server(("127.0.0.1", int(port))).close()


def test_histograms_are_cumulative_and_include_their_bounds():
    histogram, written = Histogram([1.0, 2.0]), Scrape("model")
    for value, times in (1.0, 1), (1.5, 2), (9.0, 1):
        histogram.observe(value, times)
    written.histogram("a:b", "", histogram)
    assert re.findall(r"} (\S+)", written.render().decode()) == ["1.0", "3.0", "4.0", "4.0", "13.0"]


def test_a_json_log_line_is_one_object(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logs, "_PACKAGES", ())
    logs.set_up_logs(Logs("json"), "gateway")
    logging.warning("two\n%s", "lines", extra=logs.fields(request_id="a", absent=None))
    logging.captureWarnings(False)
    line = json.loads(capsys.readouterr().err)
    assert line.pop("time").endswith("Z")
    assert line == {
        "level": "warning",
        "service": "gateway",
        "message": "two\nlines",
        "request_id": "a",
    }


def test_spans_go_over_grpc_too_and_obey_the_clients_sampling(monkeypatch):
    with collect_over_grpc() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        tracer = Tracer("gateway")
        assert tracer.start("unsampled", f"00-{'1' * 32}-{'2' * 16}-00") is None
        span = tracer.start("fresh", "not a traceparent")
        span.end()
        tracer.flush()
        eventually(lambda: "fresh" in collector.trace(span.trace_id))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "smoke")
    with pytest.raises(StartupError, match="smoke"):
        Tracer("gateway")


def test_tracing_that_is_off_loads_nothing():
    program = (
        "import sys; from twinserve_common.telemetry.tracing import Tracer;"
        "assert Tracer('gateway').start('request', '') is None;"
        "assert 'opentelemetry' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", program], env={"PYTHONPATH": ":".join(sys.path)}, check=True
    )
