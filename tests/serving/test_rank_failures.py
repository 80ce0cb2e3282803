"""A dead or stuck rank ends its worker's other ranks, and leaves no client waiting."""

import signal
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.serving.test_launcher import is_gone
from tests.support.server import serve, wait_until

RANK_TIMEOUT = 5
# Limits on hangs, with room for a busy machine. The default --rank-timeout would pass neither.
EXIT_LIMIT, CLIENT_LIMIT = RANK_TIMEOUT + 10, 45


def read_reply(server, max_tokens, on_first_token=lambda: None):
    """Returns once the client knows how its request ended. Waiting too long raises."""
    body = {"model": server.model, "prompt": [1, 2, 3], "max_tokens": max_tokens}
    body |= {"stream": True, "ignore_eos": True, "logprobs": 0}
    with (
        suppress(httpx.NetworkError, httpx.RemoteProtocolError),
        httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=CLIENT_LIMIT) as r,
    ):
        for index, _ in enumerate(r.iter_lines()):
            if index == 0 and r.is_success:
                on_first_token()


# Every pair of the three choices occurs once.
@pytest.mark.parametrize(
    ("victim", "how", "when"),
    [
        ("leader", "SIGKILL", "idle"),
        ("leader", "SIGSTOP", "mid-request"),
        ("follower", "SIGKILL", "mid-request"),
        ("follower", "SIGSTOP", "idle"),
    ],
)
def test_the_other_rank_exits_by_itself(tiny, victim, how, when):
    flags = "--tp-size", 2, "--rank-timeout", RANK_TIMEOUT
    with serve(tiny("llama")[1], *flags, may_crash=True) as server:
        launcher = psutil.Process(server.process.pid)
        leader = psutil.Process(server.workers()[0]["pid"])
        (follower,) = set(launcher.children()) - {leader}
        failing, other = (leader, follower) if victim == "leader" else (follower, leader)

        def fail():
            # A frozen launcher can neither stop ranks nor replace them.
            launcher.suspend()
            try:
                assert not is_gone(leader) and not is_gone(follower)
                failing.send_signal(getattr(signal, how))
                wait_until(lambda: is_gone(other), EXIT_LIMIT)
            finally:
                launcher.resume()

        try:
            if when == "idle":
                fail()
                read_reply(server, 2)
            else:
                read_reply(server, 150, fail)
            wait_until(lambda: is_gone(failing) and is_gone(other))
        finally:
            with suppress(psutil.NoSuchProcess):
                failing.kill()
