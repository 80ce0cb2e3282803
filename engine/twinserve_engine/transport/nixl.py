"""Moves the bytes of frames by one-sided reads of host memory. Belongs to the event loop.

Prefill lends each part in a registered buffer until decode acknowledges it. Decode reads it into
a buffer of its own, so neither pool is ever exposed.
"""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from twinserve.v1.worker_pb2 import CacheFrame
from twinserve_common.errors import StartupError
from twinserve_engine.cache.layout import CacheLayout
from twinserve_engine.transport.interface import HandoffError

_LENDING_BUFFERS = 64
_POLL_SECONDS = 0.001
_EAGER_POLLS = 200


class _Agent:
    def __init__(self, layout: CacheLayout) -> None:
        # UCX would otherwise listen, with no authentication, on every network interface.
        os.environ.setdefault("UCX_TLS", "sm,self")
        # NIXL takes only transports that report a dead peer; shared memory does so on request.
        os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        try:
            import nixl
        except ImportError as error:
            raise StartupError(
                f"--kv-transport nixl needs the nixl extra, `pip install '.[nixl]'`: {error}"
            ) from error
        # The bindings' exceptions have no base class of their own.
        self._errors: tuple[type[Exception], ...] = (RuntimeError,)
        self._errors += tuple(
            kind
            for kind in vars(nixl).values()
            if isinstance(kind, type) and issubclass(kind, Exception)
        )
        self._buffer_bytes = layout.largest_part_bytes
        config = nixl.nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False)
        try:
            self._agent = nixl.nixl_agent(uuid.uuid4().hex, config)
        except self._errors as error:
            raise StartupError(
                f"NIXL cannot start with UCX_TLS={os.environ['UCX_TLS']}: {error}"
            ) from error

    def _new_buffers(self, count: int) -> list[np.ndarray]:
        memory = np.empty((count, self._buffer_bytes), np.uint8)
        self._agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
        return list(memory)


class NixlLender(_Agent):
    """Prefill's end."""

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        self._free = self._new_buffers(_LENDING_BUFFERS)
        self.metadata: bytes = self._agent.get_agent_metadata()
        self._answering: asyncio.Task[None] | None = None

    def lend(self, data: np.ndarray) -> np.ndarray | None:
        """A buffer that starts with `data`, or None if all are lent."""
        if not self._free:
            return None
        buffer = self._free.pop()
        buffer[: len(data)] = data
        if self._answering is None or self._answering.done():
            self._answering = asyncio.create_task(self._answer_readers())
        return buffer

    def take_back(self, buffer: np.ndarray) -> None:
        self._free.append(buffer)

    async def _answer_readers(self) -> None:
        """A reader cannot connect unless this end is polled."""
        while len(self._free) < _LENDING_BUFFERS:
            self._agent.get_new_notifs()
            await asyncio.sleep(_POLL_SECONDS)


class NixlReader(_Agent):
    """Decode's end."""

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        self._free: list[np.ndarray] = []
        # Reads of ended fetches. Each may yet write to its buffer.
        self._abandoned: list[tuple[Any, np.ndarray]] = []

    def connect(self, metadata: bytes) -> bytes:
        """Returns the lender's name. A known lender keeps its connection."""
        with self._as_handoff_error():
            return self._agent.add_remote_agent(metadata)

    def disconnect(self, lender: bytes) -> None:
        with suppress(*self._errors):  # NIXL itself forgets a peer that it finds dead.
            self._agent.remove_remote_agent(lender)

    async def read(
        self, lender: bytes, frame: CacheFrame, use: Callable[[memoryview], Awaitable[None]]
    ) -> None:
        """The bytes that `use` is given last only until it returns."""
        size = frame.lent.size
        if not 0 < size <= self._buffer_bytes:
            raise HandoffError(f"prefill lent {size} bytes, which no part has")
        self._abandoned = [read for read in self._abandoned if not self._reclaim(*read)]
        with self._as_handoff_error():
            self._free = self._free or self._new_buffers(1)
            here, there = (
                self._agent.get_xfer_descs([(address, size, 0)], "DRAM")
                for address in (self._free[-1].ctypes.data, frame.lent.address)
            )
            handle = self._agent.initialize_xfer("READ", here, there, lender)
            buffer = self._free.pop()
            try:
                await self._transfer(handle)
                await use(buffer[:size].data)
            finally:
                if not self._reclaim(handle, buffer):
                    self._abandoned.append((handle, buffer))

    async def _transfer(self, handle: Any) -> None:
        state, polls = self._agent.transfer(handle), 0
        while state == "PROC":
            polls += 1
            await asyncio.sleep(0 if polls < _EAGER_POLLS else _POLL_SECONDS)
            state = self._agent.check_xfer_state(handle)
        if state != "DONE":
            raise HandoffError("the NIXL read from prefill failed")

    def _reclaim(self, handle: Any, buffer: np.ndarray) -> bool:
        with suppress(*self._errors):
            if self._agent.check_xfer_state(handle) == "PROC":
                return False
        handle.release()
        self._free.append(buffer)
        return True

    @contextmanager
    def _as_handoff_error(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise HandoffError(f"the NIXL read from prefill failed: {error}") from error
