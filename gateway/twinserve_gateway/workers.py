"""The workers behind this gateway, and the choice among them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import grpc

from twinserve.v1.worker_pb2 import DescribeRequest, DescribeResponse
from twinserve.v1.worker_pb2_grpc import PrefillStub, WorkerStub
from twinserve_common.errors import StartupError
from twinserve_common.rpc import open_channel
from twinserve_common.security import ClusterCredentials
from twinserve_gateway.decode_stream import DecodeStream
from twinserve_gateway.errors import UnavailableError

ROLES = frozenset({"prefill", "decode"})
_FIRST_DESCRIBE_TIMEOUT_S = 30.0
_DESCRIBE_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class ModelLimits:
    context_length: int
    vocab_size: int


class Worker:
    """One worker process, and the load that this gateway has put on it."""

    def __init__(self, address: str, credentials: ClusterCredentials) -> None:
        self.address = address
        self.metadata = credentials.metadata
        self.roles: frozenset[str] = frozenset()
        self.open_runs = 0
        self._channel = open_channel(address, credentials)
        self.prefill_stub = PrefillStub(self._channel)
        self.worker_stub = WorkerStub(self._channel)
        self._stream: DecodeStream | None = None

    def load(self, role: str) -> int:
        return self.open_runs if role == "prefill" else len(self._stream or ())

    def connectivity(self) -> grpc.ChannelConnectivity:
        return self._channel.get_state(try_to_connect=True)

    def decode_stream(self) -> DecodeStream:
        if self._stream is None or not self._stream.is_open:
            self._stream = DecodeStream(self._channel, self.metadata)
        return self._stream

    async def describe(self, timeout_s: float) -> DescribeResponse | None:
        """None if the worker does not answer."""
        try:
            return await self.worker_stub.Describe(
                DescribeRequest(), timeout=timeout_s, metadata=self.metadata
            )
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            return None

    async def close(self, reason: str) -> None:
        if self._stream is not None:
            self._stream.close(reason)
        await self._channel.close()


class WorkerPool:
    def __init__(self, credentials: ClusterCredentials) -> None:
        self._credentials = credentials
        self._workers: list[Worker] = []
        # Set only while the pool serves.
        self._limits: ModelLimits | None = None
        self._why_not_serving = "the server is still starting"

    async def connect(self, addresses: Sequence[str]) -> None:
        self._workers = [Worker(address, self._credentials) for address in addresses]
        descriptions = await self.describe(_FIRST_DESCRIBE_TIMEOUT_S)
        for worker in self._workers:
            if worker not in descriptions:
                raise StartupError(f"the worker at {worker.address} does not answer")
            worker.roles = frozenset(tier.role for tier in descriptions[worker].tiers)
        if missing := ROLES.difference(*(worker.roles for worker in self._workers)):
            raise StartupError(f"there is no {' or '.join(sorted(missing))} worker")
        self._limits = ModelLimits(
            context_length=min(each.context_length for each in descriptions.values()),
            vocab_size=min(each.vocab_size for each in descriptions.values()),
        )

    async def close(self) -> None:
        self._limits = None
        self._why_not_serving = "the server is shutting down"
        workers, self._workers = self._workers, []
        await asyncio.gather(*(worker.close(self._why_not_serving) for worker in workers))

    async def describe(
        self, timeout_s: float = _DESCRIBE_TIMEOUT_S
    ) -> dict[Worker, DescribeResponse]:
        """A fresh report from each worker that answers."""
        workers = self._workers
        replies = await asyncio.gather(*(worker.describe(timeout_s) for worker in workers))
        return {w: reply for w, reply in zip(workers, replies, strict=True) if reply is not None}

    async def can_serve(self) -> bool:
        if self._limits is None:
            return False
        return not ROLES.difference(*(worker.roles for worker in await self.describe()))

    def limits(self) -> ModelLimits:
        if self._limits is None:
            raise UnavailableError(self._why_not_serving)
        return self._limits

    def pick(self) -> tuple[Worker, Worker]:
        """A prefill worker and a decode worker. One that hosts both tiers moves no bytes."""
        self.limits()  # Raises unless the pool serves.
        decode = self._least_loaded("decode")
        return decode if "prefill" in decode.roles else self._least_loaded("prefill"), decode

    def _least_loaded(self, role: str) -> Worker:
        states = {worker: worker.connectivity() for worker in self._workers if role in worker.roles}
        if set(states.values()) == {grpc.ChannelConnectivity.TRANSIENT_FAILURE}:
            raise UnavailableError(f"no {role} worker can be reached")
        # A dead worker has no load, so connection comes first.
        return min(
            states, key=lambda w: (states[w] != grpc.ChannelConnectivity.READY, w.load(role))
        )
