"""The launcher's handle on the processes of one worker. `child.py` is the other side."""

import asyncio
import json
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace

from twinserve_cli.rank import Started
from twinserve_common.errors import StartupError
from twinserve_common.settings import WorkerEndpoint, WorkerSettings


@dataclass(frozen=True)
class WorkerSpec:
    name: str
    role: str  # "prefill", "decode" or "embedded"
    settings: WorkerSettings
    endpoint: WorkerEndpoint = field(default_factory=WorkerEndpoint)

    @property
    def ranks(self) -> int:
        return self.settings.parallelism.tp_size


class WorkerProcesses:
    """One process for each rank. They live and die together, and may then be spawned again."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self._ranks: list[asyncio.subprocess.Process] = []
        self._cleanup = ExitStack()

    @property
    def has_drained(self) -> bool:
        return any(process.returncode == 0 for process in self._ranks)

    async def spawn(self) -> None:
        # Ranks meet through a private file. torch's TCP store would listen on every interface.
        meeting_place = self._cleanup.enter_context(
            tempfile.TemporaryDirectory(prefix="twinserve-")
        )
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        environment = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)
        for rank in range(self.spec.ranks):
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-P",  # The current folder may be a checkpoint, whose code must not be importable.
                "-m",
                "twinserve_cli.child",
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env={**os.environ, **environment},
                # Ctrl-C reaches the launcher alone, which stops in order. Not a session each,
                # since Linux may share cores evenly among sessions, whatever their niceness.
                preexec_fn=os.setpgrp,
            )
            self._ranks.append(process)
            settings = replace(
                self.spec.settings,
                rank=rank,
                rendezvous=f"file://{meeting_place}/ranks",
                local_index=self.spec.settings.local_index + rank,
            )
            assert process.stdin is not None
            orders = asdict(replace(self.spec, settings=settings))
            process.stdin.write(json.dumps(orders).encode() + b"\n")

    async def wait_until_ready(self, on_progress: Callable[[str, str], None]) -> Started:
        async def read_reports(process: asyncio.subprocess.Process) -> Started:
            assert process.stdout is not None
            async for line in process.stdout:
                match json.loads(line):
                    case {"progress": text} if process is self._ranks[0]:
                        on_progress(self.spec.name, text)
                    case {"error": text}:
                        raise StartupError(text)
                    case {"started": started}:
                        return Started(**started)
            raise StartupError(await self._describe_exit(process))

        started, *_ = await asyncio.gather(*map(read_reports, self._ranks))
        on_progress(self.spec.name, "ready")
        return started

    def signal_leader(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self._ranks[0].send_signal(number)

    async def wait_for_exit(self) -> str:
        """Returns how the first rank to end did so, as a sentence."""
        return await next(asyncio.as_completed(list(map(self._describe_exit, self._ranks))))

    async def stop(self) -> None:
        for process in self._ranks:
            with suppress(ProcessLookupError):
                process.kill()
        for process in self._ranks:
            await process.wait()
        self._ranks = []
        self._cleanup.close()

    async def _describe_exit(self, process: asyncio.subprocess.Process) -> str:
        rank, who = self._ranks.index(process), self.spec.name
        status = await process.wait()
        if self.spec.ranks > 1:
            who = f"rank {rank} of {who}"
        if status == -signal.SIGKILL:
            return f"{who} was killed, perhaps for lack of memory"
        return f"{who} exited with status {status}"
