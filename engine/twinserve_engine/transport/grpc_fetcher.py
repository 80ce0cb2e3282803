"""Decode's end of a handoff over gRPC."""

import asyncio
from concurrent.futures import Future

import grpc
import xxhash
from torch import Tensor

from twinserve.v1.worker_pb2 import CacheFrame, FetchRequest
from twinserve.v1.worker_pb2_grpc import PrefillStub
from twinserve_common.rpc import open_channel
from twinserve_common.security import ClusterCredentials
from twinserve_engine.cache.layout import CacheLayout, KvPart, Part, StatePart
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import EngineLoop
from twinserve_engine.transport.grpc_sender import HandoffError
from twinserve_engine.transport.interface import Fetch


class GrpcTransport:
    """The event loop receives and checks frames; the engine thread writes them between steps."""

    def __init__(
        self, loaded: LoadedModel, engine: EngineLoop, credentials: ClusterCredentials
    ) -> None:
        self._credentials = credentials
        self._loaded = loaded
        self._engine = engine
        self._event_loop = asyncio.get_running_loop()
        self._stubs: dict[str, PrefillStub] = {}  # Belongs to the event loop.
        self._open: dict[int, Future[None]] = {}  # Belongs to the engine thread.

    def start(self, fetch: Fetch) -> None:
        self._loaded.pool.allocator.grow(fetch.lease, fetch.tokens)
        call = asyncio.run_coroutine_threadsafe(self._receive(fetch), self._event_loop)
        self._open[fetch.request_id] = call

    def cancel(self, request_id: int) -> None:
        self._open.pop(request_id).cancel()

    async def _receive(self, fetch: Fetch) -> None:
        if fetch.prefill_address not in self._stubs:
            self._stubs[fetch.prefill_address] = PrefillStub(
                open_channel(fetch.prefill_address, self._credentials)
            )
        request = FetchRequest(request_id=fetch.request_id, tokens=fetch.tokens)
        call = self._stubs[fetch.prefill_address].Fetch(
            request, metadata=self._credentials.metadata
        )
        order = FrameOrder(self._loaded.pool.layout, fetch.tokens)
        error = None
        try:
            async for frame in call:
                data = frame.data
                part = order.accept(frame, data)
                self._engine.post(self._write, fetch, part, self._loaded.device.stage(data))
            order.check_complete()
        except grpc.aio.AioRpcError as failure:
            error = f"the fetch from prefill failed: {failure.details()}"
        except HandoffError as failure:
            error = str(failure)
        finally:
            call.cancel()
        self._engine.post(self._end, fetch, error)

    def _write(self, fetch: Fetch, part: Part, staged: Tensor) -> None:
        if not fetch.lease.released:
            self._loaded.pool.write(fetch.lease, part, self._loaded.device.upload_staged(staged))

    def _end(self, fetch: Fetch, error: str | None) -> None:
        if not fetch.lease.released:
            del self._open[fetch.request_id]
            fetch.on_end(error)


class FrameOrder:
    """Accepts exactly the frames that make up a cache of `tokens` tokens, each in its turn."""

    def __init__(self, layout: CacheLayout, tokens: int) -> None:
        self._layout = layout
        self._kv_tokens = tokens if layout.kv_layers else 0
        self._next_token = 0
        self._next_layer = 0

    def accept(self, frame: CacheFrame, data: bytes) -> Part:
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
