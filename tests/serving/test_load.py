"""Small pools under many requests: preemption, disconnects, and what is left afterwards."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests.support.server import serve, wait_until
from tests.support.tiny_models import edit_config, random_prompt

POOL = 320
MODES = {"embedded": (), "split": ("--prefill", 2, "--decode", 2)}


@pytest.fixture(scope="module", params=MODES)
def server(request, tiny):
    flags = "--max-total-tokens", POOL, "--chunked-prefill-size", 8, "--max-running-requests", 6
    with serve(tiny("bailing_hybrid")[1], *MODES[request.param], *flags) as server:
        yield server


def ask(server, index):
    prompt = random_prompt(1 + index * 37 % 90, index)
    return server.complete(prompt, 100 + index, temperature=index % 2, top_p=0.9, seed=index)


def open_request(server, **body):
    payload = json.dumps({"model": server.model, "ignore_eos": True} | body)
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    connection.sendall(
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(payload)}\r\n\r\n{payload}".encode()
    )
    return connection


def test_preempted_requests_equal_those_served_alone(server):
    alone = [ask(server, index) for index in range(24)]
    with ThreadPoolExecutor(24) as clients:
        assert list(clients.map(lambda index: ask(server, index), range(24))) == alone
    assert sum(worker["preemptions"] for worker in server.workers()) > 0
    server.wait_until_idle()


def test_disconnects_leak_nothing_and_harm_no_one(server):
    expected = ask(server, 3)

    def come_and_go(seed):
        rng = random.Random(seed)
        prompt = random_prompt(rng.randrange(1, 200), seed)
        with open_request(server, prompt=prompt, max_tokens=100, stream=bool(seed % 2)):
            time.sleep(rng.random() * 0.08)

    with ThreadPoolExecutor(9) as clients:
        neighbour = clients.submit(ask, server, 3)
        list(clients.map(come_and_go, range(200)))
    assert neighbour.result() == expected
    server.wait_until_idle()
    server.complete(random_prompt(POOL - 10), 10)


def test_a_disconnect_stops_a_request_that_would_run_for_hours(editable):
    _, folder = editable("kimi_linear")
    edit_config(folder, max_position_embeddings=10**6)
    with serve(folder, "--max-running-requests", 2) as server:
        for stream in False, True:
            with open_request(server, prompt=[3, 4, 5], max_tokens=900_000, stream=stream):
                wait_until(lambda: any(worker["pages_in_use"] > 2 for worker in server.workers()))
            server.wait_until_idle()
