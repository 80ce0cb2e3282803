"""Finds and runs the programs that these tests need."""

import random
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.programs import require
from tests.support.server import PATIENCE_S, wait_until

ROOT = Path(__file__).parents[2]


def loopback_address():
    """A new one, on which the usual ports are free. Linux gives loopback all of 127/8."""
    return "127." + ".".join(map(str, random.SystemRandom().sample(range(2, 255), 3)))


@contextmanager
def running(name, *arguments, log):
    with (
        log.open("w") as output,
        subprocess.Popen([require(name), *arguments], stdout=output, stderr=output) as process,
    ):
        try:
            process.log = log
            yield process
        finally:
            process.kill()


def wait_for_path(process, http, path):
    def answers():
        assert process.poll() is None, process.log.read_text()
        with suppress(httpx.TransportError):
            return http.get(path).is_success

    wait_until(answers, PATIENCE_S)
