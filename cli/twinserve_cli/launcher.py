"""`twinserve serve`: the gateway in this process, and each worker in a process of its own."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, NoReturn

from twinserve_cli.console import StartupDisplay
from twinserve_cli.processes import WorkerProcesses, WorkerSpec
from twinserve_cli.rank import Started
from twinserve_cli.stopping import run_until_stopped
from twinserve_common.errors import StartupError
from twinserve_common.settings import GatewaySettings
from twinserve_common.tasks import first_of

if TYPE_CHECKING:
    from twinserve_gateway.server import Gateway

_FIRST_PAUSE_S = 0.5
# A worker that has lasted this long starts again from the first pause.
_LONGEST_PAUSE_S = 30.0
_FIRST_ANSWER_S = 30.0
_log = logging.getLogger(__name__)


class Launcher:
    def __init__(self, settings: GatewaySettings, specs: list[WorkerSpec]) -> None:
        self._settings = settings
        *first_indexes, count = accumulate((spec.ranks for spec in specs), initial=0)
        self._specs = [
            replace(spec, settings=replace(spec.settings, local_index=index, local_count=count))
            for spec, index in zip(specs, first_indexes, strict=True)
        ]
        self._addresses: dict[str, str] = {}  # By worker id.
        self._gateway: Gateway | None = None

    async def run(self) -> None:
        async with AsyncExitStack() as cleanup:
            await run_until_stopped(self._serve(cleanup), self._drain)

    async def _drain(self) -> None:
        if self._gateway is not None:
            await self._gateway.drain()

    async def _serve(self, cleanup: AsyncExitStack) -> None:
        display = StartupDisplay(self._settings.model)
        cleanup.callback(display.close)
        workers = [WorkerProcesses(spec) for spec in self._specs]
        for worker in workers:
            cleanup.push_async_callback(worker.stop)
            await worker.spawn()

        # Imported only now, so that it loads while the workers do.
        from twinserve_gateway.server import Gateway

        gateway = await Gateway.open(self._settings, exports_workers=True)
        cleanup.push_async_callback(gateway.stop)
        await gateway.start(owns_process=True)
        starts = await asyncio.gather(*(w.wait_until_ready(display.show) for w in workers))
        self._addresses = {started.worker_id: started.address for started in starts}
        await gateway.pool.update(self._addresses)
        try:
            await asyncio.wait_for(gateway.pool.wait_until_all_answer(), _FIRST_ANSWER_S)
        except TimeoutError:
            raise StartupError("the gateway cannot reach its workers") from None
        self._gateway = gateway
        display.announce_gateway(gateway, self._settings)
        await first_of(
            *(self._keep_alive(gateway, *each) for each in zip(workers, starts, strict=True))
        )

    async def _keep_alive(
        self, gateway: "Gateway", worker: WorkerProcesses, started: Started
    ) -> NoReturn:
        # Its siblings now hold memory that was free when it first took its share.
        settings = replace(worker.spec.settings, memory_budget=started.memory_budget)
        worker.spec = replace(worker.spec, settings=settings)
        pause = _FIRST_PAUSE_S
        while True:
            since = time.monotonic()
            ending = await worker.wait_for_exit()
            del self._addresses[started.worker_id]
            if time.monotonic() - since > _LONGEST_PAUSE_S:
                pause = _FIRST_PAUSE_S
            while True:
                _log.warning("%s; restarting it in %g s", ending, pause)
                await worker.stop()
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_S)
                try:
                    await worker.spawn()
                    started = await worker.wait_until_ready(lambda name, progress: None)
                    break
                except (StartupError, OSError) as error:
                    ending = f"{worker.spec.name} did not start: {error}"
            self._addresses[started.worker_id] = started.address
            await gateway.pool.update(self._addresses)
            _log.info("%s is back", worker.spec.name)
