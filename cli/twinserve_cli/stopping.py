"""What signals mean to every command: SIGTERM drains, and SIGINT or a second SIGTERM stops."""

import asyncio
import signal
from collections.abc import Awaitable, Callable

from twinserve_common.tasks import first_of


async def run_until_stopped(
    serve: Awaitable[object], drain: Callable[[], Awaitable[object]]
) -> None:
    """`serve` keeps running while `drain` does. Returns or raises as soon as either ends."""
    terminated, interrupted = asyncio.Event(), asyncio.Event()
    event_loop = asyncio.get_running_loop()
    event_loop.add_signal_handler(signal.SIGINT, interrupted.set)
    event_loop.add_signal_handler(
        signal.SIGTERM, lambda: (interrupted if terminated.is_set() else terminated).set()
    )

    async def drain_when_told() -> None:
        await terminated.wait()
        await drain()

    await first_of(serve, drain_when_told(), interrupted.wait())
