"""`twinserve gateway`, `prefill` and `decode`: one member of a cluster that meets in Redis."""

import os
import signal
import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

import uvloop

from twinserve_cli.console import StartupDisplay
from twinserve_cli.membership import check_endpoint
from twinserve_cli.processes import WorkerProcesses, WorkerSpec
from twinserve_cli.rank import Started, become_rank
from twinserve_cli.stopping import run_until_stopped
from twinserve_common.errors import StartupError
from twinserve_common.registry import Registry
from twinserve_common.settings import GatewaySettings, WorkerEndpoint, WorkerSettings


async def run_gateway(settings: GatewaySettings, redis_url: str) -> None:
    from twinserve_gateway.server import Gateway

    async with AsyncExitStack() as cleanup:
        registry = Registry(redis_url, settings.cluster.cluster_token)
        cleanup.push_async_callback(registry.close)
        display = StartupDisplay(settings.model)
        cleanup.callback(display.close)
        gateway: Gateway | None = None

        async def serve() -> None:
            nonlocal gateway
            gateway = await Gateway.open(settings)
            cleanup.push_async_callback(gateway.stop)
            await gateway.start(owns_process=True)
            display.announce_gateway(gateway, settings)
            await gateway.follow(registry)

        async def drain() -> None:
            if gateway is not None:
                await gateway.drain()

        await run_until_stopped(serve(), drain)


def join_as_worker(role: str, settings: WorkerSettings, endpoint: WorkerEndpoint) -> None:
    check_endpoint(endpoint, settings.cluster)
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        settings = _as_torchrun_says(settings)
    elif (ranks := settings.parallelism.tp_size) > 1:
        spec = WorkerSpec(role, role, replace(settings, local_count=ranks), endpoint)
        uvloop.run(_run_local_ranks(spec))
        return
    display = StartupDisplay(settings.model) if settings.rank == 0 else None
    become_rank(role, settings, endpoint, partial(_show, display, role))


def _as_torchrun_says(settings: WorkerSettings) -> WorkerSettings:
    try:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    except ValueError as error:
        raise StartupError(
            f"RANK, WORLD_SIZE and their LOCAL_ forms are integers: {error}"
        ) from None
    if settings.parallelism.tp_size not in (1, ranks):
        raise StartupError(
            f"--tp-size is {settings.parallelism.tp_size}, but WORLD_SIZE is {ranks}"
        )
    parallelism = replace(settings.parallelism, tp_size=ranks)
    return replace(
        settings,
        parallelism=parallelism,
        rank=rank,
        local_index=local_rank,
        local_count=local_ranks,
    )


def _show(
    display: StartupDisplay | None,
    role: str,
    progress: str = "",
    started: Started | None = None,
    error: str = "",
) -> None:
    """Only the first rank has a display."""
    if error:
        if display:
            display.close()
        print(f"error: {error}", file=sys.stderr)
    elif display and started:
        display.announce_worker(role, started)
    elif display:
        display.show(role, progress)


async def _run_local_ranks(spec: WorkerSpec) -> None:
    display, worker = StartupDisplay(spec.settings.model), WorkerProcesses(spec)

    async def serve() -> None:
        await worker.spawn()
        display.announce_worker(spec.role, await worker.wait_until_ready(display.show))
        ending = await worker.wait_for_exit()
        if not worker.has_drained:
            raise StartupError(ending)

    async def drain() -> None:
        worker.signal_leader(signal.SIGTERM)
        await worker.wait_for_exit()

    try:
        await run_until_stopped(serve(), drain)
    finally:
        display.close()
        await worker.stop()
