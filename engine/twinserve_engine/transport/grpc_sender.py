"""Prefill's end of a handoff over gRPC: chunk n is sent while chunk n + 1 is computed."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import xxhash

from twinserve.v1.worker_pb2 import CacheFrame
from twinserve_common.mailbox import Mailbox
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.cache.layout import KvPart, Part
from twinserve_engine.devices.interface import Download
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import EngineLoop

# Bounds the host memory that a slow decode worker can tie up.
_MAX_UNSENT_CHUNKS = 2


class HandoffError(Exception):
    pass


@dataclass(frozen=True)
class _Chunk:
    parts: list[tuple[Part, Download]]
    last: bool


class GrpcSender:
    """A `Receiver` whose chunks come out of `frames`, on the event loop."""

    lent = None

    def __init__(self, tokens: int, loaded: LoadedModel, engine: EngineLoop) -> None:
        self.tokens = tokens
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
        self._chunks.put(HandoffError(reason))

    async def frames(self) -> AsyncIterator[CacheFrame]:
        while True:
            chunk = await self._chunks.get()
            if isinstance(chunk, HandoffError):
                raise chunk
            for part, download in chunk.parts:
                if not download.marker.reached():
                    await asyncio.to_thread(download.marker.wait)
                data = download.array.tobytes()
                frame = CacheFrame(data=data, checksum=xxhash.xxh3_64_intdigest(data))
                if isinstance(part, KvPart):
                    frame.kv.start, frame.kv.count = part.start, part.count
                else:
                    frame.state_layer = part.layer
                yield frame
            if chunk.last:
                return
            self._engine.post(self._note_chunk_sent)

    def _note_chunk_sent(self) -> None:
        self._unsent_chunks -= 1
