"""The one Decode.Generate call that carries all of this gateway's requests to a worker."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import grpc

from twinserve.v1.worker_pb2 import AddRequest, DecodeCommand, DecodeOutput
from twinserve.v1.worker_pb2_grpc import DecodeStub


def failure(reason: str) -> DecodeOutput:
    return DecodeOutput(ending=DecodeOutput.ENDING_FAILED, error=reason)


class DecodeStream:
    """Each request gets outputs until one has an ending, or until it is cancelled."""

    def __init__(self, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
        self.is_open = True
        self._receivers: dict[int, Callable[[DecodeOutput], None]] = {}
        # A call takes one write at a time. The queue also lets `add` and `cancel` never wait.
        self._commands: asyncio.Queue[DecodeCommand] = asyncio.Queue()
        self._call = DecodeStub(channel).Generate(metadata=metadata)
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read())]

    def __len__(self) -> int:
        return len(self._receivers)

    def add(self, request: AddRequest, receive: Callable[[DecodeOutput], None]) -> None:
        assert self.is_open
        self._receivers[request.request_id] = receive
        self._commands.put_nowait(DecodeCommand(add=request))

    def cancel(self, request_id: int) -> None:
        """Does nothing for a request that has ended."""
        if self._receivers.pop(request_id, None) is not None:
            self._commands.put_nowait(DecodeCommand(cancel=request_id))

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
            while True:
                await self._call.write(await self._commands.get())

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
