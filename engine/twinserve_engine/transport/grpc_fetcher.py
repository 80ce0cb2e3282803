"""Decode's end of a handoff over gRPC."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import grpc
import xxhash
from torch import Tensor

from twinserve.v1.worker_pb2 import CacheFrame, FetchRequest
from twinserve.v1.worker_pb2_grpc import PrefillStub
from twinserve_common.security import ClusterCredentials
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.cache.layout import CacheLayout, KvPart, Part, StatePart
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import EngineLoop
from twinserve_engine.transport.interface import Fetch, HandoffError
from twinserve_engine.transport.nixl import NixlReader
from twinserve_engine.transport.peers import Peer, Peers

# Of all fetches together, the frames that may wait in host memory for a step to end.
MAX_UNWRITTEN_FRAMES = 64


class GrpcTransport:
    """The event loop receives and checks frames; the engine thread writes them between steps."""

    def __init__(
        self,
        loaded: LoadedModel,
        engine: EngineLoop,
        credentials: ClusterCredentials,
        one_sided: bool = False,
    ) -> None:
        self._credentials = credentials
        self._loaded = loaded
        self._engine = engine
        self._event_loop = asyncio.get_running_loop()
        self._reader = NixlReader(loaded.pool.layout) if one_sided else None
        self._peers = Peers(credentials, self._reader)
        self._room = asyncio.Semaphore(MAX_UNWRITTEN_FRAMES)
        self._open: dict[int, Future[None]] = {}  # Belongs to the engine thread.

    def cached_tokens(self, request_id: int, replica: int) -> int:
        return 0  # The cache is in another worker, and serves every replica alike.

    def offer(self, lease: Lease, token_ids: Sequence[int]) -> None:
        pass  # Pages never travel back to prefill.

    def start(self, fetch: Fetch) -> None:
        self._loaded.pool.allocator.grow(fetch.lease, fetch.tokens)
        call = asyncio.run_coroutine_threadsafe(self._receive(fetch), self._event_loop)
        self._open[fetch.request_id] = call

    def cancel(self, request_id: int) -> None:
        self._open.pop(request_id).cancel()

    async def _receive(self, fetch: Fetch) -> None:
        error = None
        with self._peers.use(fetch.prefill_address) as peer:
            call = PrefillStub(peer.channel).Fetch(metadata=self._credentials.metadata)
            try:
                await self._take_frames(fetch, call, peer)
            except grpc.aio.AioRpcError as failure:
                error = f"the fetch from prefill failed: {failure.details()}"
            except HandoffError as failure:
                error = str(failure)
            finally:
                call.cancel()
        self._engine.post(self._end, fetch, error)

    async def _take_frames(self, fetch: Fetch, call: grpc.aio.StreamStreamCall, peer: Peer) -> None:
        """Returns only if the call ends well, which shows that no lent buffer was reused early."""
        reader, lender = self._reader, b""
        order = FrameOrder(self._loaded.pool.layout, fetch.tokens)
        request = FetchRequest(
            request_id=fetch.request_id, tokens=fetch.tokens, one_sided=reader is not None
        )
        await _tell(call, request)
        while (frame := await call.read()) is not grpc.aio.EOF:
            if reader and frame.lender:
                peer.lenders.add(lender := reader.connect(frame.lender))
            if reader and frame.HasField("lent"):
                await reader.read(lender, frame, partial(self._stage, fetch, order, frame))
            else:
                await self._stage(fetch, order, frame, frame.data)
            await _tell(call, FetchRequest())
        order.check_complete()

    async def _stage(
        self, fetch: Fetch, order: "FrameOrder", frame: CacheFrame, data: bytes | memoryview
    ) -> None:
        part = order.accept(frame, data)
        await self._room.acquire()
        self._engine.post(self._write, fetch, part, self._loaded.device.stage(data))

    def _write(self, fetch: Fetch, part: Part, staged: Tensor) -> None:
        if not fetch.lease.released:
            self._loaded.pool.write(fetch.lease, part, self._loaded.device.upload_staged(staged))
        self._event_loop.call_soon_threadsafe(self._room.release)

    def _end(self, fetch: Fetch, error: str | None) -> None:
        if not fetch.lease.released:
            del self._open[fetch.request_id]
            fetch.on_end(error)


async def _tell(call: grpc.aio.StreamStreamCall, message: FetchRequest) -> None:
    with suppress(asyncio.InvalidStateError):  # The call has ended, and the next read says why.
        await call.write(message)


class FrameOrder:
    """Accepts exactly the frames that make up a cache of `tokens` tokens, each in its turn."""

    def __init__(self, layout: CacheLayout, tokens: int) -> None:
        self._layout = layout
        self._kv_tokens = tokens if layout.kv_layers else 0
        self._next_token = 0
        self._next_layer = 0

    def accept(self, frame: CacheFrame, data: bytes | memoryview) -> Part:
        part: Part
        if frame.HasField("kv"):
            part = KvPart(frame.kv.start, frame.kv.count)
            in_turn = self._next_token == part.start < part.start + part.count <= self._kv_tokens
            self._next_token += part.count
        else:
            part = StatePart(frame.state_layer)
            in_turn = self._next_layer == part.layer < self._layout.state_layers
            self._next_layer += 1
        if not in_turn:
            raise HandoffError(f"prefill sent {part} out of turn")
        if len(data) != (expected := self._layout.part_bytes(part)):
            raise HandoffError(f"prefill sent {len(data)} bytes for {part}, which has {expected}")
        if xxhash.xxh3_64_intdigest(data) != frame.checksum:
            raise HandoffError(f"{part} arrived with a wrong checksum")
        return part

    def check_complete(self) -> None:
        if (self._next_token, self._next_layer) != (self._kv_tokens, self._layout.state_layers):
            raise HandoffError("prefill ended the handoff early")
