"""One worker: an engine thread with its tiers, behind their gRPC services."""

import asyncio
import gc
import logging
import secrets
import signal
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import grpc

from twinserve.v1 import worker_pb2_grpc
from twinserve_cli.membership import advertised_address, hold_lease
from twinserve_cli.rank import Started
from twinserve_cli.stopping import run_until_stopped
from twinserve_cli.tiers import embed_tiers, load_for_role
from twinserve_common.errors import StartupError
from twinserve_common.listening import listen_if_asked
from twinserve_common.rpc import RequireWorkerId, add_health_and_reflection, new_server
from twinserve_common.security import ClusterCredentials
from twinserve_common.settings import WorkerEndpoint, WorkerSettings
from twinserve_common.tasks import first_of
from twinserve_common.telemetry.metrics import Scrape, serving_metrics
from twinserve_common.telemetry.worker_metrics import add_worker_metrics
from twinserve_decode.grammars import GrammarCompiler
from twinserve_decode.servicer import DecodeServicer
from twinserve_decode.tier import DecodeTier
from twinserve_engine.health import WorkerHealth
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import EngineLoop
from twinserve_engine.servicer import WorkerServicer
from twinserve_engine.telemetry import WorkerTelemetry
from twinserve_engine.transport.grpc_fetcher import GrpcTransport
from twinserve_prefill.servicer import PrefillServicer
from twinserve_prefill.tier import PrefillTier

# Long enough for every gateway to hear that this worker is draining.
_NOTICE_S = 1.0
_DRAIN_POLL_S = 0.1
_LAST_STEP_S = 2.0
_log = logging.getLogger(__name__)


async def run_worker(
    role: str, settings: WorkerSettings, endpoint: WorkerEndpoint, report: Callable[..., None]
) -> None:
    """Serves until it has drained or is interrupted, and raises if the engine fails.

    Ranks other than the first have no port: they do as it orders.
    """
    worker_id = secrets.token_hex(8)
    if settings.rank == 0:  # The port comes first, so that a clash is reported early.
        telemetry = WorkerTelemetry(role)
        metrics_listener = listen_if_asked(endpoint.host, endpoint.metrics_port)
        credentials = ClusterCredentials(settings.cluster)
        guards = [*credentials.interceptors, RequireWorkerId(worker_id)]
        server, port = new_server(
            endpoint.host, endpoint.port, guards, credentials.server_tls, pings_clients=True
        )
    loaded = load_for_role(role, settings, lambda text: report(progress=text))
    engine = EngineLoop(loaded.after_step)
    tiers = _build_tiers(role, loaded, settings, engine)
    # A full collection would otherwise walk all of torch's objects in the middle of a stream.
    gc.freeze()
    loaded.world.start_watchdog(settings.rank_timeout)
    if settings.rank:
        # torchrun signals every rank, and the first needs them all while it drains.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
        report(started=Started(worker_id, "", loaded.memory_budget))
        return loaded.world.follow()
    loaded.world.lead()
    started = Started(worker_id, advertised_address(endpoint, port), loaded.memory_budget)
    leader = _Leader(settings, loaded, engine, tiers, server, telemetry)
    lease = hold_lease(endpoint, settings, started, loaded.fingerprint, leader.loads)
    scrape = partial(leader.scrape, endpoint.served_model_name or settings.model)
    async with serving_metrics(metrics_listener, scrape):
        return await leader.run(lambda: report(started=started), lease)


class _Leader:
    """A worker's first rank, from the moment that it has loaded."""

    def __init__(
        self,
        settings: WorkerSettings,
        loaded: LoadedModel,
        engine: EngineLoop,
        tiers: Sequence[DecodeTier | PrefillTier],
        server: grpc.aio.Server,
        telemetry: WorkerTelemetry,
    ) -> None:
        self._settings, self._loaded, self._engine = settings, loaded, engine
        self._tiers, self._server, self._telemetry = tiers, server, telemetry
        self._health = WorkerHealth(engine, settings.stall_timeout)
        self._prefill: PrefillServicer | None = None
        self._servicer = WorkerServicer(loaded, engine, tiers, self._health, telemetry)
        worker_pb2_grpc.add_WorkerServicer_to_server(self._servicer, server)
        self._services = ["twinserve.v1.Worker"]
        for tier in tiers:
            if isinstance(tier, PrefillTier):
                caches = not settings.disable_prefix_cache
                one_sided = settings.kv_transport == "nixl"
                self._prefill = PrefillServicer(
                    loaded, engine, tier.scheduler, telemetry, caches, one_sided
                )
                worker_pb2_grpc.add_PrefillServicer_to_server(self._prefill, server)
                self._services.append("twinserve.v1.Prefill")
            else:
                grammars = GrammarCompiler(settings, loaded.model.config.vocab_size)
                decode = DecodeServicer(loaded, engine, tier.scheduler, grammars, telemetry)
                worker_pb2_grpc.add_DecodeServicer_to_server(decode, server)
                self._services.append("twinserve.v1.Decode")

    def loads(self) -> list[dict[str, Any]]:
        return [asdict(tier.load()) for tier in self._tiers]

    async def scrape(self, model_name: str) -> bytes:
        scrape = Scrape(model_name)
        add_worker_metrics(scrape, self._servicer.description())
        return scrape.render()

    async def run(self, on_ready: Callable[[], None], lease: Coroutine[None, None, object]) -> None:
        probes = await add_health_and_reflection(self._server, self._services)
        # Not the loop's own executor, whose shutdown would wait for a stalled engine.
        engine = asyncio.wrap_future(ThreadPoolExecutor(1, "engine").submit(self._run_engine))

        async def serve() -> None:
            await self._server.start()
            on_ready()
            watching = self._health.watch(self._loaded.world.heartbeat, probes, self._services)
            experts = self._telemetry.watch_experts(self._loaded.recorder, self._engine)
            await first_of(asyncio.shield(engine), watching, experts, lease)
            raise StartupError("the engine has stalled, and is not expected to go on")

        try:
            await run_until_stopped(serve(), self._drain)
        finally:
            await self._server.stop(grace=None)
            self._engine.stop()
            await asyncio.wait([engine], timeout=_LAST_STEP_S)
            self._telemetry.tracer.flush()

    async def _drain(self) -> None:
        """What is still open afterwards fails, and gateways move it at no cost to its retries."""
        _log.info("draining for at most %g s", self._settings.drain_timeout)
        self._health.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(max(self._settings.drain_timeout, _NOTICE_S)):
                await asyncio.sleep(_NOTICE_S)
                while self._is_busy():
                    await asyncio.sleep(_DRAIN_POLL_S)
                await asyncio.sleep(_DRAIN_POLL_S)  # For the last messages to leave.

    def _is_busy(self) -> bool:
        has_requests = any((load := tier.load()).running or load.waiting for tier in self._tiers)
        return has_requests or bool(self._prefill and self._prefill.open_fetches)

    def _run_engine(self) -> None:
        self._loaded.device.enter_thread()
        self._engine.run(self._tiers)
        if self._loaded.world.topology.size > 1:
            self._loaded.world.dismiss()


def _build_tiers(
    role: str, loaded: LoadedModel, settings: WorkerSettings, engine: EngineLoop
) -> tuple[DecodeTier | PrefillTier, ...]:
    if role == "prefill":
        return (PrefillTier(loaded, settings),)
    if role == "decode":
        credentials = ClusterCredentials(settings.cluster)
        transport = GrpcTransport(loaded, engine, credentials, settings.kv_transport == "nixl")
        return (DecodeTier(loaded, settings, transport),)
    return embed_tiers(loaded, settings)
