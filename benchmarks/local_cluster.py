"""A cluster on loopback, with its own Redis, whose members can be killed, frozen and restarted."""

import os
import random
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from tests.support.server import PATIENCE_S, TWINSERVE, hold_nothing, wait_until

TOKEN, REDIS_PASSWORD = "local-cluster-token", "local-redis-password"
# Ordinary tokens of the tiny hybrid.
TINY_TOKENS = range(3, 251)


def free_port() -> int:
    """Below the ephemeral range, so that no connection takes it while its server is down."""
    for port in random.SystemRandom().sample(range(20000, 32000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


class Member:
    """A command that always restarts on the same port."""

    def __init__(self, command: Sequence[object], port: int, log: Path, ready: str) -> None:
        self.command, self.port, self.log, self._ready = list(map(str, command)), port, log, ready
        self.log.touch()
        self.start()

    def start(self) -> None:
        self._log_start = self.log.stat().st_size
        environment = os.environ | {"TWINSERVE_CLUSTER_TOKEN": TOKEN}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment)

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            said = self.log.read_bytes()[self._log_start :].decode()
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.log.stem} exited:\n{said}")
            return re.search(self._ready, said) is not None

        wait_until(is_ready)

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def drain(self) -> int:
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def kill(self) -> None:
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            for process in (self.process, *family):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


class LocalCluster:
    def __init__(self, model: Path | str, folder: Path) -> None:
        """`folder` gets the logs."""
        self.model, self.folder = model, folder
        self.members: list[Member] = []
        self.workers: dict[str, list[Member]] = {"prefill": [], "decode": []}
        port = free_port()
        self.redis_url = f"redis://:{REDIS_PASSWORD}@127.0.0.1:{port}"
        options = "--bind", "127.0.0.1", "--port", port, "--requirepass", REDIS_PASSWORD
        command = "redis-server", *options, "--save", "", "--dir", folder
        self.redis = self._add("redis", command, port, "Ready to accept")
        self.http = httpx.Client(timeout=PATIENCE_S, trust_env=False)

    def __enter__(self) -> "LocalCluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        for member in self.members:
            member.kill()

    def add(
        self, role: str, *flags: object, program: Sequence[object] = (TWINSERVE,), port: int = 0
    ) -> Member:
        port = port or free_port()
        command = *program, role, self.model, "--redis", self.redis_url, "--port", port, *flags
        if role == "gateway":
            self.gateway = self._add(role, (*command, "--grpc-port", 0), port, "Ready in")
            self.url = self.http.base_url = f"http://127.0.0.1:{port}"
            return self.gateway
        self.workers[role].append(worker := self._add(role, command, port, "Ready in"))
        return worker

    def report(self) -> list[dict[str, Any]]:
        return self.http.get("/v1/workers").json()["data"]

    def load_of(self, worker: Member) -> dict[str, Any]:
        """Empty unless the gateway hears from it."""
        return next((each for each in self.report() if each["pid"] == worker.process.pid), {})

    def wait_until_serving(self, *workers: Member) -> None:
        for member in self.gateway, *workers:
            member.wait_until_ready()
        wait_until(lambda: all(self.load_of(w).get("state") == "serving" for w in workers))

    def is_idle(self) -> bool:
        return hold_nothing(self.report())

    def _add(self, name: str, command: Sequence[object], port: int, ready: str) -> Member:
        self.members.append(Member(command, port, self.folder / f"{name}-{port}.log", ready))
        return self.members[-1]


@contextmanager
def running(
    *roles: str, model: str | None = None, flags: tuple = (), gateway_flags: tuple = ()
) -> Iterator[LocalCluster]:
    """A gateway and a worker for each role, all serving. The default model is a tiny hybrid."""
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(model or _write_tiny_hybrid(Path(folder, "model")), Path(folder)) as cluster,
    ):
        cluster.add("gateway", *gateway_flags)
        cluster.wait_until_serving(*[cluster.add(role, *flags) for role in roles])
        yield cluster


def _write_tiny_hybrid(folder: Path) -> Path:
    from tests.support.tiny_models import build

    build("bailing_hybrid").save_pretrained(folder)
    return folder
