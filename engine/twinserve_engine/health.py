"""A worker's state, from its engine's progress and from whether it has been told to leave."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckResponse

from twinserve.v1.worker_pb2 import DescribeResponse
from twinserve_engine.loop import EngineLoop
from twinserve_engine.ranks.world import HEARTBEAT_SECONDS

LIVENESS = "liveness"
# After this many stall timeouts, the worker gives up on its engine.
_STALLS_BEFORE_EXIT = 3


class WorkerHealth:
    def __init__(self, engine: EngineLoop, stall_seconds: float) -> None:
        self.is_draining = False
        self._engine = engine
        self._stall_beats = stall_seconds / HEARTBEAT_SECONDS
        # Counted in beats, not by the clock, so that a process that was frozen whole starts afresh.
        self._missed_beats = 0

    @property
    def state(self) -> "DescribeResponse.State":
        if self._missed_beats > self._stall_beats:
            return DescribeResponse.STATE_STALLED
        return (
            DescribeResponse.STATE_DRAINING if self.is_draining else DescribeResponse.STATE_SERVING
        )

    async def watch(
        self, on_beat: Callable[[], None], probes: Any, services: Sequence[str]
    ) -> None:
        """Has the engine run `on_beat` between steps, and returns if it has long stopped doing so.

        Keeps the gRPC health service `probes` up to date.
        """

        def beat() -> None:
            on_beat()
            self._missed_beats = 0

        while self._missed_beats < _STALLS_BEFORE_EXIT * self._stall_beats:
            verdicts = dict.fromkeys(["", *services], self.state == DescribeResponse.STATE_SERVING)
            verdicts[LIVENESS] = self.state != DescribeResponse.STATE_STALLED
            for name, is_good in verdicts.items():
                await probes.set(
                    name,
                    HealthCheckResponse.SERVING if is_good else HealthCheckResponse.NOT_SERVING,
                )
            self._missed_beats += 1
            self._engine.post(beat)
            await asyncio.sleep(HEARTBEAT_SECONDS)
