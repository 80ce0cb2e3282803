"""The launcher's handle on the processes of one worker. `child.py` is the other side."""

import asyncio
import json
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from twinserve_common.errors import StartupError
from twinserve_common.settings import WorkerSettings


@dataclass(frozen=True)
class WorkerSpec:
    name: str
    role: str  # "prefill", "decode" or "embedded"
    settings: WorkerSettings

    @property
    def ranks(self) -> int:
        return self.settings.parallelism.tp_size


class WorkerProcesses:
    """One process for each rank. They live and die together."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self._ranks: list[asyncio.subprocess.Process] = []
        # Ranks meet through a private file. torch's TCP store would listen on every interface.
        self._meeting_place = tempfile.TemporaryDirectory(prefix="twinserve-")

    async def spawn(self) -> None:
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
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops in order.
            )
            self._ranks.append(process)
            settings = replace(
                self.spec.settings,
                rank=rank,
                rendezvous=f"file://{self._meeting_place.name}/ranks",
                local_index=self.spec.settings.local_index + rank,
            )
            assert process.stdin is not None
            orders = {"role": self.spec.role, "settings": asdict(settings)}
            process.stdin.write(json.dumps(orders).encode() + b"\n")

    async def wait_until_ready(self, on_progress: Callable[[str, str], None]) -> str:
        """Returns the worker's address."""

        async def read_reports(process: asyncio.subprocess.Process) -> int:
            assert process.stdout is not None
            async for line in process.stdout:
                match json.loads(line):
                    case {"progress": text} if process is self._ranks[0]:
                        on_progress(self.spec.name, text)
                    case {"error": text}:
                        raise StartupError(text)
                    case {"port": port}:
                        return port
            raise StartupError(await self._describe_exit(process))

        port, *_ = await asyncio.gather(*map(read_reports, self._ranks))
        on_progress(self.spec.name, "ready")
        return f"127.0.0.1:{port}"

    async def wait_for_exit(self) -> str:
        """Returns how the first rank to end did so, as a sentence."""
        return await next(asyncio.as_completed(list(map(self._describe_exit, self._ranks))))

    async def stop(self) -> None:
        for process in self._ranks:
            with suppress(ProcessLookupError):
                process.kill()
        for process in self._ranks:
            await process.wait()
        self._meeting_place.cleanup()

    async def _describe_exit(self, process: asyncio.subprocess.Process) -> str:
        status, who = await process.wait(), self.spec.name
        if self.spec.ranks > 1:
            who = f"rank {self._ranks.index(process)} of {who}"
        if status == -signal.SIGKILL:
            return f"{who} was killed, perhaps for lack of memory"
        return f"{who} exited with status {status}"
