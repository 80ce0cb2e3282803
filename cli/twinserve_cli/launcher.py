"""`twinserve serve`: the gateway in this process, and each worker in a process of its own."""

import asyncio
import signal
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from twinserve_cli.console import StartupDisplay
from twinserve_cli.processes import WorkerProcess
from twinserve_common.rpc import join_address
from twinserve_common.settings import GatewaySettings, WorkerSettings

if TYPE_CHECKING:
    from twinserve_gateway.server import Gateway


async def serve(
    gateway_settings: GatewaySettings, worker_settings: WorkerSettings, roles: dict[str, str]
) -> str | None:
    """Runs one worker for each name in `roles`. Returns why it stopped, or None for a signal."""
    async with AsyncExitStack() as cleanup:
        serving = asyncio.create_task(_serve(gateway_settings, worker_settings, roles, cleanup))
        for signal_number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(signal_number, serving.cancel)
        with suppress(asyncio.CancelledError):
            return await serving
    return None


async def _serve(
    gateway_settings: GatewaySettings,
    worker_settings: WorkerSettings,
    roles: dict[str, str],
    cleanup: AsyncExitStack,
) -> str:
    display = StartupDisplay(worker_settings.model)
    cleanup.callback(display.close)
    workers = []
    for index, (name, role) in enumerate(roles.items()):
        settings = replace(worker_settings, local_index=index, local_count=len(roles))
        workers.append(await WorkerProcess.spawn(name, role, settings))
        cleanup.push_async_callback(workers[-1].stop)

    # Imported only now, so that it loads while the workers do.
    from twinserve_gateway.server import Gateway

    gateway = Gateway(gateway_settings)
    cleanup.push_async_callback(gateway.stop)
    addresses = await asyncio.gather(*(worker.wait_until_ready(display.show) for worker in workers))
    await gateway.start(addresses)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(gateway_settings.host, gateway_settings.host)
    url = f"http://{join_address(host, gateway.port)}"
    display.announce(url, join_address(host, gateway.grpc_port), *_example_request(gateway))
    return await next(asyncio.as_completed([worker.wait_for_exit() for worker in workers]))


def _example_request(gateway: "Gateway") -> tuple[str, dict[str, object]]:
    model = gateway.model_name
    if gateway.can_chat:
        messages = [{"role": "user", "content": "Hello!"}]
        return "/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 64}
    prompt = "Once upon a time" if gateway.has_tokenizer else [1, 2, 3]
    return "/v1/completions", {"model": model, "prompt": prompt, "logprobs": 0, "max_tokens": 8}
