"""One worker process, as this gateway sees it: whether it answers, and how loaded it is."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import grpc

from twinserve.v1.worker_pb2 import DescribeRequest, DescribeResponse, TierLoad
from twinserve.v1.worker_pb2_grpc import PrefillStub, WorkerStub
from twinserve_common.rpc import WORKER_ID_KEY, open_channel
from twinserve_common.security import ClusterCredentials
from twinserve_gateway.decode_stream import DecodeStream
from twinserve_gateway.sent_prefixes import SentPrefixes

_PROBE_PERIOD_S = 0.25
# A worker's event loop answers, so a long step of its engine is no silence.
_SILENCE_S = 5.0
_LATE_S = 1.0
_log = logging.getLogger(__name__)


def state_name(description: DescribeResponse) -> str:
    return DescribeResponse.State.Name(description.state).removeprefix("STATE_").lower()


@dataclass
class Demand:
    """Reports lag behind a burst, so this gateway's own share is counted as it changes."""

    own: int = 0
    others: int = 0

    @property
    def total(self) -> int:
        return self.own + self.others


class Worker:
    def __init__(
        self,
        worker_id: str,
        address: str,
        credentials: ClusterCredentials,
        on_probe: Callable[[], None],
    ) -> None:
        self.id = worker_id
        self.address = address
        # A later process on the same port refuses calls that name this one.
        self.metadata = (*credentials.metadata, (WORKER_ID_KEY, worker_id))
        # The last that it gave.
        self.description = DescribeResponse()
        self.tiers: dict[str, TierLoad] = {}
        self.answers = False
        self.is_doubted = False
        self.prefill_tokens, self.decode_slots, self.decode_pages = Demand(), Demand(), Demand()
        self.prefixes = SentPrefixes()
        # Each is called with the reason when the worker stops answering or stalls.
        self.on_loss: set[Callable[[str], None]] = set()
        self._channel = open_channel(address, credentials)
        self.prefill_stub = PrefillStub(self._channel)
        self.worker_stub = WorkerStub(self._channel)
        self._stream: DecodeStream | None = None
        self._problem: str | None = None
        self._probe_now = asyncio.Event()
        self._heard_at = 0.0
        self._probing = asyncio.create_task(self._keep_probing(on_probe))

    @property
    def is_serving(self) -> bool:
        return self.answers and self.description.state == DescribeResponse.STATE_SERVING

    @property
    def is_draining(self) -> bool:
        return self.description.state == DescribeResponse.STATE_DRAINING

    @property
    def is_late(self) -> bool:
        return asyncio.get_running_loop().time() - self._heard_at > _LATE_S

    def doubt(self) -> None:
        """Keeps requests away until it has answered again."""
        self.is_doubted = True
        self._probe_now.set()

    def decode_stream(self) -> DecodeStream:
        if self._stream is None or not self._stream.is_open:
            self._stream = DecodeStream(self._channel, self.metadata)
        return self._stream

    async def describe(self, timeout_s: float) -> DescribeResponse:
        return await self.worker_stub.Describe(
            DescribeRequest(), timeout=timeout_s, metadata=self.metadata
        )

    async def close(self, reason: str) -> None:
        self._probing.cancel()
        self.answers = False
        self._give_up_requests(reason)
        await self._channel.close()

    async def _keep_probing(self, on_probe: Callable[[], None]) -> None:
        while True:
            self._probe_now.clear()
            problem = await self._probe()
            if problem is not None:
                self._give_up_requests(f"the worker at {self.address} {problem}")
            if bool(problem) != bool(self._problem) and not self.is_draining:
                _log.warning("worker %s at %s %s", self.id, self.address, problem or "is back")
            self._problem = problem
            self.is_doubted = self._probe_now.is_set()
            on_probe()
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_PERIOD_S):
                    await self._probe_now.wait()

    async def _probe(self) -> str | None:
        """Returns what is wrong with the worker."""
        demands = self.prefill_tokens, self.decode_slots, self.decode_pages
        own_before = [demand.own for demand in demands]
        try:
            self.description = await self.describe(_SILENCE_S)
        except grpc.aio.AioRpcError as error:
            self.answers = False
            return f"does not answer: {error.details()}"
        self.answers, self._heard_at = True, asyncio.get_running_loop().time()
        self.tiers = {tier.role: tier for tier in self.description.tiers}
        prefill, decode = (self.tiers.get(role, TierLoad()) for role in ("prefill", "decode"))
        reported = prefill.queued_tokens, decode.running + decode.waiting, decode.pages_in_use
        for demand, total, before in zip(demands, reported, own_before, strict=True):
            demand.others = max(0, total - max(before, demand.own))
        return "has stalled" if self.description.state == DescribeResponse.STATE_STALLED else None

    def _give_up_requests(self, reason: str) -> None:
        if self._stream is not None:
            self._stream.close(reason)
        for notify in list(self.on_loss):
            notify(reason)
