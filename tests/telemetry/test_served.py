"""The metrics and traces of a real split server."""

import numpy as np
import pytest

from tests.gateway.stack import events
from tests.support.server import wait_until
from tests.support.tiny_models import random_prompt
from tests.telemetry.support import MODEL_NAME, SECRET_WORD, Scraped
from twinserve_engine.telemetry import load_imbalance

TRACE_ID, CLIENT_SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_one_scrape_counts_the_work_of_all_three_services(server):
    before = Scraped(server.http.get("/metrics"))
    prompt = random_prompt(200)
    bodies = [{"prompt": prompt, "max_tokens": 5, "ignore_eos": True}] * 3
    usages = [server.http.post("/v1/completions", json=body).json()["usage"] for body in bodies]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    server.wait_until_idle()
    after = Scraped(server.http.get("/metrics"))

    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert {sample.labels["model_name"] for sample in after.samples} == {MODEL_NAME}
    assert rise("vllm:prompt_tokens_total") == 600
    assert rise("vllm:generation_tokens_total") == 15
    assert rise("vllm:prefix_cache_queries_total", role="prefill") == 3 * 199
    assert rise("vllm:prefix_cache_hits_total", role="prefill") == cached > 0
    assert rise("twinserve:handoff_seconds_count") == 3
    assert rise("twinserve:handoff_bytes_total") > 3 * 199
    queue, first, whole = (
        rise(f"vllm:{name}_seconds_sum")
        for name in ("request_queue_time", "time_to_first_token", "e2e_request_latency")
    )
    assert 0 < queue < first <= whole
    for role in "prefill", "decode":
        assert after("twinserve:gateway_workers", role=role) == 1
        assert after("twinserve:expert_load_imbalance", role=role) == pytest.approx(1)
        assert after("vllm:kv_cache_usage_perc", role=role) == 0


def test_a_running_request_shows_on_its_worker(server):
    body = {"prompt": SECRET_WORD, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        next(lines := response.iter_lines())
        scraped = Scraped(server.http.get("/metrics"))
        lines.close()
    assert scraped("vllm:num_requests_running", role="decode") == 1
    assert 0 < scraped("vllm:kv_cache_usage_perc", role="decode") < 1
    assert 0 < scraped("twinserve:state_slot_usage_perc", role="decode") < 1
    server.wait_until_idle()


def test_one_trace_crosses_the_three_services(server, collector):
    headers = {"traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN_ID}-01", "x-request-id": "traced"}
    body = {"prompt": f"{SECRET_WORD} " * 40, "max_tokens": 4, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_timings": True}}
    reply = server.http.post("/v1/completions", json=body, headers=headers)
    timings = events(reply.iter_lines())[-1]["timings"]
    wait_until(lambda: len(collector.trace(TRACE_ID)) == 5)

    spans = collector.trace(TRACE_ID)
    root = spans.pop("POST /v1/completions")
    assert root.span.parent_span_id.hex() == CLIENT_SPAN_ID
    assert root.attributes["twinserve.request_id"] == "traced"
    assert root.attributes["twinserve.prefill_ms"] == timings["prefill_ms"] > 0
    assert sum(timings.values()) < root.attributes["twinserve.total_ms"] + 0.3  # Each is rounded.
    assert {name: each.service for name, each in spans.items()} == {
        "queue": "twinserve-gateway",
        "prefill": "twinserve-prefill",
        "handoff": "twinserve-gateway",
        "decode": "twinserve-decode",
    }
    assert {each.span.parent_span_id for each in spans.values()} == {root.span.span_id}
    assert spans["decode"].attributes["twinserve.ending"] == "length"
    assert [event.name for event in spans["decode"].span.events] == ["first token"]
    assert SECRET_WORD not in str(collector.spans)


def test_imbalance_adds_up_each_layers_busiest_group():
    halves, counts = np.array([[0, 1], [2, 3]]), np.array([[6, 2, 0, 0], [1, 1, 3, 3]])
    assert load_imbalance([halves, halves], counts) == (8 + 6) / (4 + 4)
    assert load_imbalance([halves, halves], 0 * counts) == 1
