"""The launcher's handle on one worker process. `child.py` is the other side."""

import asyncio
import json
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from twinserve_common.errors import StartupError
from twinserve_common.settings import WorkerSettings


class WorkerProcess:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self._process = process

    @staticmethod
    async def spawn(name: str, role: str, settings: WorkerSettings) -> "WorkerProcess":
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # The current folder may be a checkpoint, whose code must not be importable.
            "-m",
            "twinserve_cli.child",
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops in order.
        )
        assert process.stdin is not None
        orders = {"role": role, "settings": asdict(settings)}
        process.stdin.write(json.dumps(orders).encode() + b"\n")
        return WorkerProcess(name, process)

    async def wait_until_ready(self, on_progress: Callable[[str, str], None]) -> str:
        """Returns the worker's address."""
        assert self._process.stdout is not None
        async for line in self._process.stdout:
            match json.loads(line):
                case {"progress": text}:
                    on_progress(self.name, text)
                case {"error": text}:
                    raise StartupError(text)
                case {"port": port}:
                    on_progress(self.name, "ready")
                    return f"127.0.0.1:{port}"
        raise StartupError(await self.wait_for_exit())

    async def wait_for_exit(self) -> str:
        """Returns how it ended, as a sentence."""
        status = await self._process.wait()
        if status == -signal.SIGKILL:
            return f"{self.name} was killed, perhaps for lack of memory"
        return f"{self.name} exited with status {status}"

    async def stop(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
