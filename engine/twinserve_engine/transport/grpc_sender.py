"""Prefill's end of a handoff over gRPC: chunk n is sent while chunk n + 1 is computed."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

import grpc
import numpy as np
import xxhash

from twinserve.v1.worker_pb2 import CacheFrame
from twinserve_common.mailbox import Mailbox
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.cache.layout import KvPart, Part
from twinserve_engine.devices.interface import Download
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import EngineLoop
from twinserve_engine.telemetry import WorkerTelemetry
from twinserve_engine.transport.interface import CacheSource, HandoffError
from twinserve_engine.transport.nixl import NixlLender

# Bounds the host memory that a slow decode worker can tie up.
_MAX_UNSENT_CHUNKS = 2
# Bounds what one fetch can leave in decode's gRPC buffers, and how many buffers it can borrow.
MAX_UNACKNOWLEDGED_FRAMES = 4


async def serve_fetch(
    context: grpc.aio.ServicerContext,
    source: CacheSource,
    loaded: LoadedModel,
    engine: EngineLoop,
    lender: NixlLender | None,
    telemetry: WorkerTelemetry,
) -> None:
    """The body of `Prefill.Fetch`."""
    if (request := await context.read()) is grpc.aio.EOF:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the Fetch names no request")
    sender = GrpcSender(request.tokens, loaded, engine)
    if request.one_sided and lender is None:
        reason = "decode has --kv-transport nixl, and this prefill worker does not"
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
    engine.post(source.attach, request.request_id, sender)
    stream = _FrameStream(context, lender if request.one_sided else None)
    try:
        async for part, data in sender.parts():
            await stream.write(part, data)
        await stream.wait_until_unacknowledged(0)
        telemetry.count_handoff(sender.sent_bytes, time.monotonic() - sender.computed_at)
    except HandoffError as error:
        if not sender.failed:
            engine.post(source.abort, request.request_id, str(error))
        await context.abort(grpc.StatusCode.ABORTED, str(error))
    except BaseException:
        engine.post(source.abort, request.request_id, "the Fetch was cancelled")
        raise
    finally:
        stream.close()


@dataclass(frozen=True)
class _Chunk:
    parts: list[tuple[Part, Download]]
    last: bool


class GrpcSender:
    """A `Receiver` whose chunks come out of `parts`, on the event loop."""

    lent = None

    def __init__(self, tokens: int, loaded: LoadedModel, engine: EngineLoop) -> None:
        self.tokens = tokens
        self.failed = False
        self.sent_bytes = 0
        # When the first part of the last chunk was ready.
        self.computed_at = 0.0
        self._loaded = loaded
        self._engine = engine
        self._chunks: Mailbox[_Chunk | HandoffError] = Mailbox()
        self._unsent_chunks = 0  # Belongs to the engine thread.

    def has_room(self) -> bool:
        return self._unsent_chunks < _MAX_UNSENT_CHUNKS

    def send(self, lease: Lease, start: int, end: int) -> None:
        pool, device, last = self._loaded.pool, self._loaded.device, end == self.tokens
        parts = pool.layout.parts(start, end, with_state=last)
        chunk = _Chunk([(part, device.download(pool.read(lease, part))) for part in parts], last)
        self._unsent_chunks += 1
        self._chunks.put(chunk)

    def fail(self, reason: str) -> None:
        self.failed = True
        self._chunks.put(HandoffError(reason))

    async def parts(self) -> AsyncIterator[tuple[Part, np.ndarray]]:
        while True:
            chunk = await self._chunks.get()
            if isinstance(chunk, HandoffError):
                raise chunk
            for part, download in chunk.parts:
                if not download.marker.reached():
                    await asyncio.to_thread(download.marker.wait)
                if chunk.last and not self.computed_at:
                    self.computed_at = time.monotonic()
                self.sent_bytes += download.array.nbytes
                yield part, download.array
            if chunk.last:
                return
            self._engine.post(self._note_chunk_sent)

    def _note_chunk_sent(self) -> None:
        self._unsent_chunks -= 1


class _FrameStream:
    """Writes frames no further ahead of decode's acknowledgements than is allowed."""

    def __init__(self, context: grpc.aio.ServicerContext, lender: NixlLender | None) -> None:
        self._context = context
        self._lender = lender
        self._metadata = lender.metadata if lender else b""
        # For each frame, the buffer that it borrows.
        self._unacknowledged: deque[np.ndarray | None] = deque()
        self._heard = asyncio.Event()
        self._listening = asyncio.create_task(self._listen())

    async def write(self, part: Part, data: np.ndarray) -> None:
        await self.wait_until_unacknowledged(MAX_UNACKNOWLEDGED_FRAMES - 1)
        frame = CacheFrame(checksum=xxhash.xxh3_64_intdigest(data.data), lender=self._metadata)
        self._metadata = b""
        if isinstance(part, KvPart):
            frame.kv.start, frame.kv.count = part.start, part.count
        else:
            frame.state_layer = part.layer
        # Waiting for a buffer would let one frozen decode worker hold up all the others.
        if (buffer := self._lender.lend(data) if self._lender else None) is None:
            frame.data = data.tobytes()
        else:
            frame.lent.address, frame.lent.size = buffer.ctypes.data, len(data)
        self._unacknowledged.append(buffer)
        await self._context.write(frame)

    async def wait_until_unacknowledged(self, most: int) -> None:
        while len(self._unacknowledged) > most:
            if self._listening.done():
                raise HandoffError("decode stopped acknowledging frames")
            self._heard.clear()
            await self._heard.wait()

    def close(self) -> None:
        self._listening.cancel()
        while self._unacknowledged:
            self._release_oldest()

    async def _listen(self) -> None:
        try:
            while await self._context.read() is not grpc.aio.EOF and self._unacknowledged:
                self._release_oldest()
                self._heard.set()
        finally:
            self._heard.set()

    def _release_oldest(self) -> None:
        if (buffer := self._unacknowledged.popleft()) is not None and self._lender:
            self._lender.take_back(buffer)
