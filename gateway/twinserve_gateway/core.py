"""What both fronts share: from a parsed request to a generation that the workers can serve."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from twinserve_gateway.access import Access
from twinserve_gateway.admission import Admission
from twinserve_gateway.errors import UnknownModelError
from twinserve_gateway.generation import Choice, Generation
from twinserve_gateway.planner import Planner
from twinserve_gateway.relay import Relay
from twinserve_gateway.request import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChat,
    TokenizeText,
)
from twinserve_gateway.retries import Retries
from twinserve_gateway.telemetry.monitor import Monitor
from twinserve_gateway.telemetry.record import RequestRecord
from twinserve_gateway.workers import WorkerPool

# Up to about a millisecond of reading and tokenising stays on the event loop.
_INLINE_BYTES = 4 << 10
_SMALL_BYTES = 64 << 10
# Tokenising takes a hundred times the text's size in memory, so few prompts may do it at once.
_THREADS = 2
_Result = TypeVar("_Result")


class Core:
    """`size` is always that of the client's message, in bytes."""

    def __init__(
        self,
        model_name: str,
        planner: Planner,
        pool: WorkerPool,
        access: Access,
        admission: Admission,
        monitor: Monitor,
    ) -> None:
        self.monitor = monitor
        self.access = access
        self.admission = admission
        self.model_name = model_name
        self.tokenizer = planner.tokenizer
        self.pool = pool
        self._planner = planner
        # A small request never waits behind a large one, or behind a grammar.
        self._quick_threads = ThreadPoolExecutor(_THREADS, "quick")
        self._slow_threads = ThreadPoolExecutor(_THREADS, "slow")

    @property
    def is_ready(self) -> bool:
        return self.pool.can_serve and not self.admission.is_draining

    @property
    def context_length(self) -> int | None:
        """None until a worker has reported."""
        return self.pool.last_limits.context_length if self.pool.last_limits else None

    def close(self) -> None:
        self._quick_threads.shutdown(wait=False)
        self._slow_threads.shutdown(wait=False)

    def check_model(self, model: str | None) -> None:
        if model and model != self.model_name:
            raise UnknownModelError("model", f"this server has {self.model_name!r}, not {model!r}")

    async def compute(self, work: Callable[[], _Result], size: int) -> _Result:
        """For work whose cost follows a size."""
        if size <= _INLINE_BYTES:
            return work()
        return await self._in_thread(work, is_slow=size > _SMALL_BYTES)

    async def accept(
        self,
        request: CompletionRequest | ChatRequest,
        tenant: bytes,
        size: int,
        record: RequestRecord,
    ) -> Generation:
        """Raises whatever can be known to be wrong before a worker is called."""
        prompts = len(request.prompts) if isinstance(request, CompletionRequest) else 1
        with self.admission.admit(prompts * request.n):
            self.check_model(request.model)
            record.expect(request, size)
            # With no workers, this waits and refuses while the front can still send a status.
            plan = partial(self._planner.plan, request, tenant, await self.pool.limits())
            size *= request.n
            if request.is_constrained:
                plans = await self._in_thread(plan, is_slow=True)
            elif isinstance(request, ChatRequest):  # A template is a program.
                plans = await self._in_thread(plan, is_slow=size > _SMALL_BYTES)
            else:
                plans = await self.compute(plan, size)
            retries = Retries()
            choices = [
                Choice(index, each, Relay(self.pool, self.admission, each, retries, record))
                for index, each in enumerate(plans)
            ]
            return Generation(choices, request.n)

    async def tokenize(self, request: TokenizeText | TokenizeChat, size: int) -> list[int]:
        self.check_model(request.model)
        work = partial(self._planner.prompts.tokenize, request)
        return await self._in_thread(work, is_slow=size > _SMALL_BYTES)

    async def detokenize(self, request: DetokenizeRequest, size: int) -> str:
        self.check_model(request.model)
        return await self.compute(partial(self._planner.prompts.detokenize, request.tokens), size)

    async def _in_thread(self, work: Callable[[], _Result], *, is_slow: bool) -> _Result:
        threads = self._slow_threads if is_slow else self._quick_threads
        return await asyncio.get_running_loop().run_in_executor(threads, work)
