"""Writes plain counters in Prometheus's format, and serves them on a port of their own."""

import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from itertools import accumulate

from prometheus_client import Metric, generate_latest

from twinserve.v1 import worker_pb2
from twinserve_common.rpc import join_address
from twinserve_common.telemetry.histogram import Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_log = logging.getLogger(__name__)


class Scrape:
    """One reading of a process's metrics."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._families: dict[str, Metric] = {}

    def gauge(self, name: str, meaning: str, value: float, **labels: str) -> None:
        self._add(self._family(name, meaning, "gauge"), "", value, labels)

    def counter(self, name: str, meaning: str, value: float, **labels: str) -> None:
        family = self._family(name.removesuffix("_total"), meaning, "counter")
        self._add(family, "_total", value, labels)

    def histogram(
        self, name: str, meaning: str, values: Histogram | worker_pb2.Histogram, **labels: str
    ) -> None:
        family = self._family(name, meaning, "histogram")
        bounds = *map(str, values.bounds), "+Inf"
        for bound, count in zip(bounds, accumulate(values.counts), strict=True):
            self._add(family, "_bucket", count, {**labels, "le": bound})
        self._add(family, "_count", sum(values.counts), labels)
        self._add(family, "_sum", values.sum, labels)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def render(self) -> bytes:
        return generate_latest(self)

    def _family(self, name: str, meaning: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(name, meaning, kind)
        return self._families[name]

    def _add(self, family: Metric, suffix: str, value: float, labels: Mapping[str, str]) -> None:
        family.add_sample(family.name + suffix, {"model_name": self._model_name, **labels}, value)


@asynccontextmanager
async def serving_metrics(
    listener: socket.socket | None, read: Callable[[], Awaitable[bytes]]
) -> AsyncIterator[None]:
    """Answers GET /metrics, and nothing else, to anyone."""
    if listener is None:
        yield
        return
    from aiohttp import web

    async def answer(request: web.Request) -> web.Response:
        return web.Response(body=await read(), headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.router.add_get("/metrics", answer)
    # aiohttp would log a traceback for each malformed request.
    quiet = logging.Logger(__name__, logging.CRITICAL)
    runner = web.AppRunner(app, access_log=None, logger=quiet, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        _log.info("metrics are at http://%s/metrics", join_address(*listener.getsockname()[:2]))
        yield
    finally:
        await runner.cleanup()
