"""One real cluster, in which each test breaks something. Answers are compared bit for bit."""

import json
import re
import secrets
import socket
import time

import grpc
import pytest
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.chaos import abandon, ask, mixed_requests, run_calmly, run_chaos
from tests.support.server import wait_until
from tests.support.tiny_models import random_prompt
from twinserve_common.registry import INDEX_KEY, LEASE_SECONDS, lease_key

# Twenty chunks, and so many pages that a worker has room for only one such request.
LONG_PROMPT = {"prompt": random_prompt(321), "max_tokens": 8}
LONG_REPLY = {"prompt": random_prompt(20), "max_tokens": 300, "stream": True}


def uncached(body):
    sampling = {"temperature": 1.2, "top_p": 0.95, "seed": 7, "ignore_eos": True, "logprobs": 2}
    return sampling | body | {"cache_salt": secrets.token_hex()}


def answer(cluster, body):
    return ask(cluster.http, uncached(body))


def open_request(cluster, body):
    payload = json.dumps(uncached(body))
    connection = socket.create_connection(("127.0.0.1", cluster.gateway.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(payload)}"
    connection.sendall(f"{head}\r\n\r\n{payload}".encode())
    return connection


def find(cluster, role, condition):
    found = []

    def search():
        found.extend(w for w in cluster.workers[role] if condition(cluster.load_of(w)))
        return found

    wait_until(search, 30)
    return found[0]


def mid_handoff(cluster, tokens_left=280):
    return find(cluster, "prefill", lambda load: 0 < load["queued_tokens"] <= tokens_left)


def mid_reply(cluster):
    return find(cluster, "decode", lambda load: load["running"] and load["pages_in_use"] > 2)


def caught_midway(cluster, threads, role):
    """The answer to expect, the one that is on its way, and the worker that is busy with it."""
    body = LONG_PROMPT if role == "prefill" else LONG_REPLY
    expected = answer(cluster, body)
    cluster.pace(role, 0.2)
    coming = threads.submit(answer, cluster, body)
    victim = (mid_handoff if role == "prefill" else mid_reply)(cluster)
    for worker in cluster.workers[role]:
        if worker is not victim:
            worker.pace.write_text("0")
    return expected, coming, victim


def probe(worker, service):
    with grpc.insecure_channel(f"127.0.0.1:{worker.port}") as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status
    return status == health_pb2.HealthCheckResponse.SERVING


def leases(cluster):
    with redis.from_url(cluster.redis_url) as client:
        values = client.mget([lease_key(each.decode()) for each in client.smembers(INDEX_KEY)])
    return [json.loads(value.partition(b" ")[2]) for value in values if value]


def assert_nothing_is_held(cluster):
    wait_until(cluster.is_idle, 30)
    answer(cluster, {"prompt": random_prompt(500), "max_tokens": 12})


def test_a_disconnect_during_any_chunk_leaks_nothing_and_caches_nothing_wrong(cluster):
    expected = answer(cluster, LONG_PROMPT)
    cluster.pace("prefill", 0.01)
    for chunk in range(20):
        abandon(cluster.http, body := uncached(LONG_PROMPT), 0.005 + 0.015 * chunk)
        wait_until(cluster.is_idle, 30)
        assert chunk % 4 or ask(cluster.http, body) == expected
    assert_nothing_is_held(cluster)


def test_a_burst_of_timeouts_leaves_nothing_behind(cluster, threads):
    cluster.pace("prefill", 0.2)  # All that is asked for would take minutes.
    list(threads.map(lambda _: abandon(cluster.http, uncached(LONG_PROMPT), 0.3), range(160)))
    wait_until(cluster.is_idle, 30)
    assert cluster.http.get("/v1/workers").json()["queued"] == 0


def test_frames_of_an_aborted_handoff_never_reach_the_next_request(cluster, threads):
    expected = answer(cluster, LONG_REPLY)
    cluster.pace("prefill", 0.2)
    with open_request(cluster, LONG_PROMPT):
        (frozen := mid_handoff(cluster)).freeze()
    cluster.pace("prefill", 0)
    cluster.pace("decode", 0.005)
    time.sleep(1.5)  # Until the gateway finds it late.
    coming = [threads.submit(answer, cluster, LONG_REPLY) for _ in range(2)]
    wait_until(lambda: any(each["running"] for each in cluster.report()), 30)
    frozen.thaw()
    assert [each.result() for each in coming] == [expected] * 2
    assert_nothing_is_held(cluster)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_request_outlives_a_frozen_worker_which_is_clean_when_it_thaws(cluster, threads, role):
    expected, coming, victim = caught_midway(cluster, threads, role)
    victim.freeze()
    assert coming.result() == expected
    victim.thaw()
    cluster.restore()


def test_a_kill_in_mid_grammar_and_mid_stop_string_changes_no_choice(cluster, threads):
    def complete(**more):
        reply = cluster.http.post("/v1/completions", json=uncached(body | more)).json()
        reply["usage"].pop("prompt_tokens_details")
        return reply["choices"], reply["usage"]

    prompts = [random_prompt(20, seed, vocab=128) for seed in range(2)]
    pattern = "[a-z]{4}[0-9A-F]{70}[G-Z]{20}"
    body = {"prompt": prompts, "n": 2, "echo": True, "max_tokens": 150, "logit_bias": {"65": 1}}
    body |= {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.3}
    body |= {"guided_json": {"type": "string", "pattern": f"^{pattern}$"}, "ignore_eos": False}
    texts = [choice["text"][-96:] for choice in complete()[0]]
    assert len(set(texts)) == 4 and all(re.fullmatch(pattern, json.loads(t)) for t in texts)
    # Each stop string is half matched for most of its reply. Two never end, so the grammar does.
    stop = [text[3:85] + "?" * (index % 2) for index, text in enumerate(texts)]
    expected = complete(stop=stop)
    assert [choice["text"][-3:] for choice in expected[0][::2]] == [t[:3] for t in texts[::2]]

    cluster.pace("decode", 0.2)
    coming = threads.submit(complete, stop=stop)

    def is_mid_stop(load):
        return load["pages_in_use"] >= 3 * (load["running"] + load["waiting"]) > 0

    find(cluster, "decode", is_mid_stop).kill()
    assert not coming.done()
    cluster.pace("decode", 0)
    assert coming.result() == expected


def test_a_request_outlives_a_cut_between_the_tiers_that_the_gateway_cannot_see(cluster, threads):
    expected, coming, victim = caught_midway(cluster, threads, "prefill")
    victim.proxy.cut_off(*(worker.process.pid for worker in cluster.workers["decode"]))
    assert coming.result() == expected
    assert cluster.load_of(victim)["state"] == "serving"
    assert_nothing_is_held(cluster)


def test_a_stalled_engine_fails_its_probes_and_loses_its_traffic(cluster, threads):
    expected, coming, victim = caught_midway(cluster, threads, "decode")
    assert probe(victim, "") and probe(victim, "liveness")
    victim.pace.write_text("inf")
    wait_until(lambda: not probe(victim, "liveness") and not probe(victim, ""), 30)
    assert coming.result() == expected
    assert victim.process.wait(60) == 1


def test_a_long_silent_prefill_and_a_long_redis_outage_break_nothing(cluster, threads):
    expected = answer(cluster, LONG_PROMPT)
    cluster.pace("prefill", 3 * LEASE_SECONDS / 16)  # Also more than five keepalive periods in all.
    coming = threads.submit(answer, cluster, LONG_PROMPT)
    first = mid_handoff(cluster, 320)
    (other,) = set(cluster.workers["prefill"]) - {first}
    cluster.redis.freeze()
    while not coming.done():
        assert cluster.http.get("/health").status_code == 200 and probe(first, "")
        assert not cluster.load_of(other)["queued_tokens"]
        time.sleep(0.1)
    assert coming.result() == expected
    cluster.redis.kill()
    cluster.restore()
    assert answer(cluster, LONG_PROMPT) == expected
    cluster.redis.wait_until_ready()
    wait_until(lambda: len(leases(cluster)) == 4)


def test_a_frozen_gateway_is_dropped_by_decode_and_goes_on_when_it_thaws(cluster, threads):
    def running():
        return sum(each["loads"][0]["running"] for each in leases(cluster))

    expected, coming, _ = caught_midway(cluster, threads, "decode")
    wait_until(running)
    cluster.gateway.freeze()
    wait_until(lambda: not running(), 30)  # The reply itself would take a minute.
    cluster.pace("decode", 0)
    cluster.gateway.thaw()
    assert coming.result() == expected


def test_sigterm_finishes_what_it_can_and_moves_the_rest(cluster, threads):
    handoff, reply = answer(cluster, LONG_PROMPT), answer(cluster, LONG_REPLY)
    cluster.pace("decode", 0.2)
    replying = threads.submit(answer, cluster, LONG_REPLY)
    victims = [mid_reply(cluster)]
    cluster.pace("prefill", 0.5)
    handing_off = threads.submit(answer, cluster, LONG_PROMPT)
    victims.append(mid_handoff(cluster))
    for worker in set(cluster.all_workers) - set(victims):
        worker.pace.write_text("0")
    for victim in victims:
        victim.process.terminate()
    wait_until(lambda: not any(probe(victim, "") for victim in victims))
    assert all(probe(victim, "liveness") for victim in victims)
    assert [victim.process.wait(30) for victim in victims] == [0, 0]
    assert (handing_off.result(), replying.result()) == (handoff, reply)


def test_a_request_waits_through_the_death_of_a_whole_tier(cluster, threads):
    expected = answer(cluster, LONG_PROMPT)
    cluster.pace("prefill", 0.2)
    with open_request(cluster, LONG_PROMPT):
        mid_handoff(cluster).freeze()
    for worker in cluster.workers["prefill"]:
        worker.kill()
    wait_until(lambda: cluster.http.get("/health").status_code == 503 and cluster.is_idle())
    assert cluster.http.get("/v1/models").json()["data"][0]["max_model_len"] == 512
    coming = threads.submit(answer, cluster, LONG_PROMPT)
    wait_until(lambda: cluster.http.get("/v1/workers").json()["queued"] == 1)
    cluster.restore()  # On the same ports.
    assert coming.result() == expected


def test_chaos(cluster):
    bodies = mixed_requests(60, seed=1)
    outcome = run_chaos(cluster, bodies, run_calmly(cluster, bodies), seed=1)
    assert not outcome.problems
    assert len(+outcome.faults) == 9
    assert_nothing_is_held(cluster)
