"""The one thread that owns the device, the pool and the schedulers."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import ParamSpec, Protocol, Self, TypeVar

from twinserve_engine.cache.allocator import Allocator
from twinserve_engine.devices.interface import Marker

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class LaunchedStep:
    """Work on the device's queue, and what to do once it is done."""

    marker: Marker
    finish: Callable[[], None]


class Scheduler(Protocol):
    @property
    def running(self) -> int: ...

    @property
    def waiting(self) -> int: ...


@dataclass(frozen=True)
class TierLoad:
    role: str
    running: int
    waiting: int
    pages_in_use: int
    slots_in_use: int
    preemptions: int = 0
    queued_tokens: int = 0

    @classmethod
    def of(cls, role: str, scheduler: Scheduler, allocator: Allocator, **counts: int) -> Self:
        held = allocator.pages_held[role], allocator.slots_held[role]
        return cls(role, scheduler.running, scheduler.waiting, *held, **counts)


class Tier(Protocol):
    def launch(self, finish_launched: Callable[[], None]) -> LaunchedStep | None:
        """Queues the tier's next step, if it has one.

        The previous one may still be running. A step that needs its result calls `finish_launched`.
        """

    def load(self) -> TierLoad:
        """Safe to call from any thread."""


class EngineLoop:
    """Gives tiers turns on the device. Other threads reach the tiers only by commands."""

    def __init__(self, after_launch: Callable[[], None] = lambda: None) -> None:
        self._after_launch = after_launch
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._launched: deque[LaunchedStep] = deque()
        self._stopping = False

    def post(
        self,
        command: Callable[_Arguments, object],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> None:
        """Runs `command` on the engine thread, between two steps."""
        self._commands.put(partial(command, *args, **kwargs))

    async def ask(self, question: Callable[[], _Result]) -> _Result:
        """Posts it, and awaits its result."""
        answer: Future[_Result] = Future()

        def run() -> None:
            if answer.set_running_or_notify_cancel():
                answer.set_result(question())

        self.post(run)
        return await asyncio.wrap_future(answer)

    def stop(self) -> None:
        self.post(setattr, self, "_stopping", True)

    def run(self, tiers: Sequence[Tier]) -> None:
        while not self._stopping:
            if not self.turn(tiers):
                self._commands.get()()

    def turn(self, tiers: Sequence[Tier]) -> bool:
        """One step for each tier that has work. False means that only a command can bring more."""
        busy = False
        for tier in tiers:
            # Only those queued by now: a flood of commands must not keep steps from running.
            for _ in range(self._commands.qsize()):
                self._commands.get()()
                busy = True
            if (step := tier.launch(self._finish_launched)) is not None:
                busy = True
                self._launched.append(step)
                # The host stays one step ahead of the device, and no more.
                while len(self._launched) > 1 or (self._launched and step.marker.reached()):
                    self._finish_oldest()
                self._after_launch()
        if self._launched and not busy:
            self._finish_oldest()
            return True
        return busy

    def _finish_launched(self) -> None:
        while self._launched:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        step = self._launched.popleft()
        step.marker.wait()
        step.finish()
