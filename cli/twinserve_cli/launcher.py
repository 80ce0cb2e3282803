"""`twinserve serve`: the gateway in this process, and each worker in a process of its own."""

import asyncio
import signal
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

from twinserve_cli.console import StartupDisplay
from twinserve_cli.processes import WorkerProcesses, WorkerSpec
from twinserve_common.rpc import join_address
from twinserve_common.settings import GatewaySettings

if TYPE_CHECKING:
    from twinserve_gateway.server import Gateway


async def run_locally(gateway_settings: GatewaySettings, specs: list[WorkerSpec]) -> str | None:
    """Returns why it stopped, or None for a signal."""
    async with AsyncExitStack() as cleanup:
        serving = asyncio.create_task(_serve(gateway_settings, specs, cleanup))
        for signal_number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(signal_number, serving.cancel)
        with suppress(asyncio.CancelledError):
            return await serving
    return None


async def _serve(
    gateway_settings: GatewaySettings, specs: list[WorkerSpec], cleanup: AsyncExitStack
) -> str:
    display = StartupDisplay(gateway_settings.model)
    cleanup.callback(display.close)
    *first_indexes, count = accumulate((spec.ranks for spec in specs), initial=0)
    workers = []
    for spec, index in zip(specs, first_indexes, strict=True):
        settings = replace(spec.settings, local_index=index, local_count=count)
        workers.append(worker := WorkerProcesses(replace(spec, settings=settings)))
        cleanup.push_async_callback(worker.stop)
        await worker.spawn()

    # Imported only now, so that it loads while the workers do.
    from twinserve_gateway.server import Gateway

    gateway = Gateway(gateway_settings)
    cleanup.push_async_callback(gateway.stop)
    addresses = await asyncio.gather(*(worker.wait_until_ready(display.show) for worker in workers))
    await gateway.start(addresses)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(gateway_settings.host, gateway_settings.host)
    url = f"{'https' if gateway_settings.tls_cert else 'http'}://{join_address(host, gateway.port)}"
    display.announce(
        url,
        join_address(host, gateway.grpc_port),
        *_example_request(gateway),
        needs_key=bool(gateway_settings.api_key),
    )
    return await next(asyncio.as_completed([worker.wait_for_exit() for worker in workers]))


def _example_request(gateway: "Gateway") -> tuple[str, dict[str, object]]:
    model = gateway.model_name
    if gateway.can_chat:
        messages = [{"role": "user", "content": "Hello!"}]
        return "/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 64}
    prompt = "Once upon a time" if gateway.has_tokenizer else [1, 2, 3]
    return "/v1/completions", {"model": model, "prompt": prompt, "logprobs": 0, "max_tokens": 8}
