"""The workers behind this gateway, which come and go."""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from twinserve.v1.worker_pb2 import DescribeResponse
from twinserve_common.security import ClusterCredentials
from twinserve_gateway.errors import SHUTTING_DOWN, UnavailableError
from twinserve_gateway.routing import Needs, Route, choose_route, with_partners
from twinserve_gateway.worker_link import Worker

_DESCRIBE_TIMEOUT_S = 2.0
# A worker's window in requests, and a decode worker's as a share of its slots. The larger counts.
LEAST_WINDOW, _WINDOW_SHARE = 32, 1 / 8
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class ModelLimits:
    context_length: int
    vocab_size: int


class WorkerPool:
    def __init__(self, credentials: ClusterCredentials, wait_s: float) -> None:
        self._credentials = credentials
        self._wait_s = wait_s
        self._workers: dict[str, Worker] = {}
        self._changed = asyncio.Event()
        self._is_closed = False
        self.can_serve = False
        self.on_change: Callable[[], None] = lambda: None
        # They outlast the workers that gave them.
        self.last_limits: ModelLimits | None = None

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers.values())

    async def update(self, listed: Mapping[str, str]) -> None:
        """Takes addresses by worker id. A worker that answers stays, whether listed or not."""
        for worker_id, address in listed.items():
            if worker_id not in self._workers and not self._is_closed:
                self._workers[worker_id] = Worker(
                    worker_id, address, self._credentials, self._review
                )
        gone = [w for w in self._workers.values() if w.id not in listed and not w.answers]
        await self._remove(gone, "the worker has left")

    async def close(self) -> None:
        self._is_closed = True
        await self._remove(list(self._workers.values()), SHUTTING_DOWN)
        self._review()

    def serving(self, role: str) -> list[Worker]:
        return [w for w in self._workers.values() if w.is_serving and role in w.tiers]

    def window(self) -> float:
        """How many requests that await a first token keep the workers busy.

        With no workers it has no limit, so that all waits for one run at the same time.
        """
        slots = (worker.tiers["decode"].slots for worker in self.serving("decode"))
        window = sum(max(LEAST_WINDOW, count * _WINDOW_SHARE) for count in slots)
        window = max(window, LEAST_WINDOW * len(self.serving("prefill")))
        return window if window and self.can_serve else math.inf

    async def describe(self) -> dict[Worker, DescribeResponse]:
        """A fresh report from each worker that answers."""
        workers = [worker for worker in self._workers.values() if worker.answers]
        # The removal of a worker cancels its call, which must not cancel the caller.
        replies = await asyncio.gather(
            *(worker.describe(_DESCRIBE_TIMEOUT_S) for worker in workers), return_exceptions=True
        )
        reports = zip(workers, replies, strict=True)
        return {worker: reply for worker, reply in reports if isinstance(reply, DescribeResponse)}

    async def limits(self) -> ModelLimits:
        """Waits until a request can be served."""
        return await self._wait_for(lambda: self.last_limits if self.can_serve else None)

    async def route(self, needs: Needs) -> Route:
        return await self._wait_for(lambda: choose_route(self._workers.values(), needs))

    async def wait_until_all_answer(self) -> None:
        while not all(worker.answers for worker in self._workers.values()):
            await self._changed.wait()

    async def _wait_for(self, find: Callable[[], _Found | None]) -> _Found:
        deadline = asyncio.get_running_loop().time() + self._wait_s
        while (found := find()) is None:
            if self._is_closed:
                raise UnavailableError(SHUTTING_DOWN)
            try:
                async with asyncio.timeout_at(deadline):
                    await self._changed.wait()
            except TimeoutError:
                raise UnavailableError(f"{self.shortage()}; waited {self._wait_s:g} s") from None
        return found

    def shortage(self) -> str:
        """Why a request has no route."""
        if missing := [role for role in ("prefill", "decode") if not self.serving(role)]:
            return f"there is no {' or '.join(missing)} worker"
        if not self.can_serve:
            return "the prefill and decode workers differ in their weights or dtypes"
        return "no pair of workers can continue this request"

    async def _remove(self, workers: list[Worker], reason: str) -> None:
        for worker in workers:
            del self._workers[worker.id]
        await asyncio.gather(*(worker.close(reason) for worker in workers))

    def _review(self) -> None:
        usable = with_partners([worker for worker in self._workers.values() if worker.is_serving])
        self.can_serve = bool(usable)
        if usable:
            self.last_limits = ModelLimits(
                context_length=min(worker.description.context_length for worker in usable),
                vocab_size=min(worker.description.vocab_size for worker in usable),
            )
        self._changed.set()
        self._changed.clear()
        self.on_change()
