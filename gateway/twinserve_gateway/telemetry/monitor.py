"""Follows the open requests, and reads from them the demand that autoscalers act on."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from statistics import fmean

from twinserve_common.telemetry.metrics import Scrape, serving_metrics
from twinserve_common.telemetry.tracing import Tracer
from twinserve_common.telemetry.worker_metrics import add_worker_metrics
from twinserve_gateway.telemetry.history import History
from twinserve_gateway.telemetry.record import RequestRecord
from twinserve_gateway.telemetry.totals import Totals
from twinserve_gateway.workers import WorkerPool


@dataclass(frozen=True)
class _DecodeCapacity:
    """Of one worker. The defaults stand in until one has been seen."""

    slots: float = 256
    pages: float = float("inf")
    page_tokens: int = 1


class Monitor:
    def __init__(self, model_name: str, pool: WorkerPool, exports_workers: bool) -> None:
        """With `exports_workers`, a scrape holds the workers' metrics too."""
        self.totals = Totals()
        self.history = History(self.totals)
        self.tracer = Tracer("gateway")
        self.open: set[RequestRecord] = set()
        self._model_name, self._pool, self._exports_workers = model_name, pool, exports_workers
        self._capacity = _DecodeCapacity()

    @asynccontextmanager
    async def running(self, metrics_listener: socket.socket | None) -> AsyncIterator[None]:
        keeping_history = asyncio.create_task(self.history.keep())
        try:
            async with serving_metrics(metrics_listener, self.scrape):
                yield
        finally:
            keeping_history.cancel()
            await asyncio.to_thread(self.tracer.flush)

    @contextmanager
    def observe(self, route: str, request_id: str, traceparent: str) -> Iterator[RequestRecord]:
        record = RequestRecord(route, request_id, traceparent, self.totals, self.tracer)
        self.open.add(record)
        try:
            yield record
        except Exception as error:
            record.fail(error)
            raise
        finally:
            self.open.remove(record)
            record.close()

    def count_wrong_key(self) -> None:
        """For a call that is refused before it has a record."""
        self.totals.refusals["unauthenticated"] += 1

    def queued_prompt_tokens(self) -> int:
        return sum(
            sum(record.guessed_prompt_tokens)
            + sum(choice.prompt_tokens for choice in record.choices if not choice.has_begun)
            for record in self.open
        )

    def decode_demand(self) -> float:
        """How many decode workers the open requests would fill."""
        lengths = [length for record in self.open for length in record.guessed_prompt_tokens]
        lengths += (
            choice.prompt_tokens + choice.output_tokens
            for record in self.open
            for choice in record.choices
            if not choice.finish_reason
        )
        capacity = self._decode_capacity()
        pages = sum(-(-length // capacity.page_tokens) for length in lengths)
        return max(pages / capacity.pages, max(len(lengths), len(self.open)) / capacity.slots)

    async def scrape(self) -> bytes:
        scrape = Scrape(self._model_name)
        if self._exports_workers:
            for worker, description in (await self._pool.describe()).items():
                add_worker_metrics(scrape, description, worker=worker.id)
        self._add_demand(scrape)
        _add_totals(scrape, self.totals)
        return scrape.render()

    def _decode_capacity(self) -> _DecodeCapacity:
        if workers := self._pool.serving("decode"):
            self._capacity = _DecodeCapacity(
                fmean(worker.tiers["decode"].slots for worker in workers),
                fmean(worker.tiers["decode"].pages for worker in workers),
                workers[0].description.page_tokens,
            )
        return self._capacity

    def _add_demand(self, scrape: Scrape) -> None:
        for name, meaning, value in (
            ("queued_prompt_tokens", "Tokens that await prefill.", self.queued_prompt_tokens()),
            ("decode_demand", "Decode workers that open requests fill.", self.decode_demand()),
            ("open_streams", "Open requests, streamed or not.", len(self.open)),
        ):
            scrape.gauge(f"twinserve:gateway_{name}", meaning, value)
        for role in "prefill", "decode":
            count = len(self._pool.serving(role))
            scrape.gauge("twinserve:gateway_workers", "Workers that serve.", count, role=role)


def _add_totals(scrape: Scrape, totals: Totals) -> None:
    scrape.counter("vllm:prompt_tokens_total", "Prompt tokens served.", totals.prompt_tokens)
    scrape.counter("vllm:generation_tokens_total", "Tokens generated.", totals.generated_tokens)
    for name, meaning, label, counts in (
        ("vllm:request_success_total", "Choices that ended.", "finished_reason", totals.finishes),
        ("twinserve:requests_refused_total", "Requests given an error.", "reason", totals.refusals),
        (
            "twinserve:failovers_total",
            "Attempts that failed on a worker.",
            "reason",
            totals.failovers,
        ),
    ):
        for value, count in counts.items():
            scrape.counter(name, meaning, count, **{label: value})
    for name, meaning, histogram in (
        ("request_queue_time", "From arrival until prefill starts.", totals.queue_seconds),
        ("time_to_first_token", "From arrival to the first token.", totals.first_token_seconds),
        ("inter_token_latency", "From one token to the next.", totals.between_tokens_seconds),
        ("e2e_request_latency", "From arrival to the last token.", totals.whole_seconds),
    ):
        scrape.histogram(f"vllm:{name}_seconds", meaning, histogram)
