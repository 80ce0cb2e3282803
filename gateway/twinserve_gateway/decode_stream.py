"""The one Decode.Generate call that carries all of this gateway's requests to a worker."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import grpc

from twinserve.v1.worker_pb2 import AddRequest, DecodeCommand, DecodeOutput
from twinserve.v1.worker_pb2_grpc import DecodeStub

_BATCH_BYTES = 1 << 20


def failure(reason: str) -> DecodeOutput:
    return DecodeOutput(ending=DecodeOutput.ENDING_FAILED, error=reason)


class DecodeStream:
    """Each request gets outputs until one has an ending, or until it is cancelled."""

    def __init__(self, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
        self.is_open = True
        self._receivers: dict[int, Callable[[DecodeOutput], None]] = {}
        # A write takes a turn of the loop, however long that is, so each carries all that waits.
        self._unsent_adds: dict[int, AddRequest] = {}
        self._unsent_cancels: list[int] = []
        self._has_unsent = asyncio.Event()
        self._call = DecodeStub(channel).Generate(metadata=metadata)
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read())]

    def add(self, request: AddRequest, receive: Callable[[DecodeOutput], None]) -> None:
        """`request` must not change until it has had an output or been cancelled."""
        assert self.is_open
        self._receivers[request.request_id] = receive
        self._unsent_adds[request.request_id] = request
        self._has_unsent.set()

    def cancel(self, request_id: int) -> None:
        """Does nothing for a request that has ended."""
        is_open = self._receivers.pop(request_id, None) is not None
        if self._unsent_adds.pop(request_id, None) is None and is_open:
            self._unsent_cancels.append(request_id)
            self._has_unsent.set()

    def close(self, reason: str) -> None:
        """Fails every request on the stream."""
        self.is_open = False
        self._call.cancel()
        for task in self._tasks:
            task.cancel()
        while self._receivers:
            _, receive = self._receivers.popitem()
            receive(failure(reason))

    async def _write(self) -> None:
        # A write fails only when the call has, and the reader reports that.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while await self._has_unsent.wait():
                await self._call.write(self._take_unsent())

    def _take_unsent(self) -> DecodeCommand:
        command, size = DecodeCommand(cancels=self._unsent_cancels), 0
        self._unsent_cancels.clear()
        while self._unsent_adds and size < _BATCH_BYTES:
            command.adds.append(self._unsent_adds.pop(next(iter(self._unsent_adds))))
            size += command.adds[-1].ByteSize()
        if not self._unsent_adds:
            self._has_unsent.clear()
        return command

    async def _read(self) -> None:
        reason = "the decode worker ended its stream"
        try:
            async for step in self._call:
                for output in step.outputs:
                    if receive := self._receivers.get(output.request_id):
                        if output.ending:
                            del self._receivers[output.request_id]
                        receive(output)
        except grpc.aio.AioRpcError as error:
            reason = f"the decode worker was lost: {error.details()}"
        finally:
            self.close(reason)
