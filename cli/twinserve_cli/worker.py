"""One worker: an engine thread with its tiers, behind their gRPC services."""

import asyncio
import gc
from collections.abc import Callable, Sequence
from functools import partial

from twinserve.v1 import worker_pb2_grpc
from twinserve_cli.embedded import embed_tiers
from twinserve_common.rpc import add_health_and_reflection, new_server
from twinserve_common.security import ClusterCredentials
from twinserve_common.settings import WorkerSettings
from twinserve_decode.runner import DecodeRunner
from twinserve_decode.servicer import DecodeServicer
from twinserve_decode.tier import DecodeTier
from twinserve_engine.loading import LoadedModel, load_model
from twinserve_engine.loop import EngineLoop, Tier
from twinserve_engine.ranks.world import HEARTBEAT_SECONDS, World
from twinserve_engine.servicer import WorkerServicer
from twinserve_engine.transport.grpc_fetcher import GrpcTransport
from twinserve_prefill.servicer import PrefillServicer
from twinserve_prefill.tier import PrefillTier


async def run_worker(
    role: str,
    settings: WorkerSettings,
    on_progress: Callable[[str], None],
    on_ready: Callable[[int], None],
) -> None:
    """Serves on a free loopback port, which `on_ready` gets, until the engine fails.

    Ranks other than the first have no port: they do as it orders.
    """
    credentials = ClusterCredentials(settings.cluster)
    rehearse = partial(_rehearse, role, settings)
    loaded = load_model(settings, on_progress, rehearse, prefills=role != "decode")
    engine = EngineLoop(loaded.after_step)
    tiers = _build_tiers(role, loaded, settings, engine)
    # A full collection would otherwise walk all of torch's objects in the middle of a stream.
    gc.freeze()
    loaded.world.start_watchdog(settings.rank_timeout)
    if settings.rank:
        on_ready(0)
        return loaded.world.follow()
    loaded.world.lead()
    server, port = new_server("127.0.0.1", 0, credentials.interceptors, credentials.server_tls)
    worker_pb2_grpc.add_WorkerServicer_to_server(WorkerServicer(loaded, engine, tiers), server)
    services = ["twinserve.v1.Worker"]
    for tier in tiers:
        if isinstance(tier, PrefillTier):
            prefill = PrefillServicer(
                loaded, engine, tier.scheduler, not settings.disable_prefix_cache
            )
            worker_pb2_grpc.add_PrefillServicer_to_server(prefill, server)
            services.append("twinserve.v1.Prefill")
        else:
            decode = DecodeServicer(loaded, engine, tier.scheduler)
            worker_pb2_grpc.add_DecodeServicer_to_server(decode, server)
            services.append("twinserve.v1.Decode")
    await add_health_and_reflection(server, services)
    await server.start()
    on_ready(port)
    heartbeat = asyncio.create_task(_beat(engine, loaded.world))
    try:
        await asyncio.to_thread(_run_engine, loaded, engine, tiers)
    finally:
        heartbeat.cancel()
        engine.stop()
        await server.stop(grace=None)


async def _beat(engine: EngineLoop, world: World) -> None:
    while True:
        engine.post(world.heartbeat)
        await asyncio.sleep(HEARTBEAT_SECONDS)


def _rehearse(role: str, settings: WorkerSettings, loaded: LoadedModel) -> None:
    if role != "decode":
        PrefillTier(loaded, settings)
    if role != "prefill":
        DecodeRunner(loaded, largest_graph=0)


def _run_engine(loaded: LoadedModel, engine: EngineLoop, tiers: Sequence[Tier]) -> None:
    loaded.device.enter_thread()
    engine.run(tiers)


def _build_tiers(
    role: str, loaded: LoadedModel, settings: WorkerSettings, engine: EngineLoop
) -> tuple[DecodeTier | PrefillTier, ...]:
    if role == "prefill":
        return (PrefillTier(loaded, settings),)
    if role == "decode":
        return (
            DecodeTier(
                loaded,
                settings,
                GrpcTransport(loaded, engine, ClusterCredentials(settings.cluster)),
            ),
        )
    return embed_tiers(loaded, settings)
