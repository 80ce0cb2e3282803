"""The rendered CPU chart, run as local processes."""

import json
import shlex
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.programs import require
from tests.support.server import PATIENCE_S, wait_until

CLIENTS = 4


def complete(cluster, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    reply = cluster.http.post("/v1/completions", json={"model": "tiny"} | body)
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]["text"]


def workers(cluster):
    return cluster.http.get("/v1/workers").json()


@contextmanager
def steady_load(cluster):
    """Each client repeats a request, and must always get its first answer. Yields the counts."""
    prompts = [list(range(3 + client, 40)) for client in range(CLIENTS)]
    expected = [complete(cluster, prompt, 48) for prompt in prompts]
    counts, is_over = [0] * CLIENTS, threading.Event()

    def repeat(client):
        while not is_over.wait(0.05):
            assert complete(cluster, prompts[client], 48) == expected[client]
            counts[client] += 1

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(repeat, client) for client in range(CLIENTS)]
        try:
            yield counts
        finally:
            is_over.set()
            for client in clients:
                client.result()


def test_helm_test_gets_a_completion(cluster):
    pod = cluster.new_pod("test").start()
    assert pod.process.wait(PATIENCE_S) == 0, pod.log.read_text()
    assert json.loads(pod.log.read_text())["usage"]["completion_tokens"] == 4


def test_the_notes_print_a_working_request(cluster):
    (line,) = (line for line in cluster.release.notes.splitlines() if "curl" in line)
    line = line.replace("http://localhost:8000", cluster.pods["gateway"][0].url("http"))
    _, *arguments = shlex.split(line.replace("$KEY", cluster.keys["api-key"]))
    reply = subprocess.check_output([require("curl"), "-s", "--noproxy", "*", *arguments])
    assert json.loads(reply)["usage"]["prompt_tokens"] == len(["Once", "upon", "a", "time"])


def test_tiers_scale_under_load_and_no_request_fails(cluster):
    def wait_for_every_client():
        before = list(counts)
        wait_until(lambda: all(now > then for now, then in zip(counts, before, strict=True)))

    def wait_until_busy(pod):
        wait_until(
            lambda: any(
                w["running"] for w in workers(cluster)["data"] if w["pid"] == pod.process.pid
            )
        )

    with steady_load(cluster) as counts:
        cluster.scale(decode=3)
        for pod in reversed(cluster.pods["decode"]):
            wait_until_busy(pod)
        cluster.scale(decode=1)
        wait_for_every_client()
        cluster.scale(prefill=0)
        wait_until(lambda: workers(cluster)["queued"] == CLIENTS)
        assert cluster.pods["gateway"][0].passes("readinessProbe")
        cluster.scale(prefill=1)
        wait_for_every_client()
