"""The threads that run launches.

A launch's tasks are dealt out as one contiguous range per thread. A thread works through its own
from the front, so that it streams through memory, then steals from the back of the others. The
caller works too, and waits only for tasks that were claimed: a thread that is asleep or has lost
its core holds nobody up.
"""

import ctypes
import threading
import weakref
from array import array
from collections.abc import Callable, Mapping
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from twinserve_kernels.cpu.atomics import (
    atomic_add,
    atomic_load,
    compare_and_swap,
    pause,
    sched_yield,
)
from twinserve_kernels.cpu.kernel import Kernel, compiled, inlined
from twinserve_kernels.cpu.pointers import I32, I64, Words

# The words of a launch. It has `min(UNITS, *LIVE_UNITS) * TASKS_PER_UNIT` tasks.
_FUNCTION, _UNITS, _LIVE_UNITS, _TASKS_PER_UNIT, _LENGTH, _ARGUMENTS = range(6)

# The words that the threads share, spaced so that no two contend for a cache line. Thread t's
# unclaimed tasks are at `_RANGES + t * _SPACING`, as `end << 32 | first`.
_SPACING = 16
_LAUNCH, _LAUNCH_COUNT, _UNFINISHED, _RUNNING, _RANGES = range(0, 5 * _SPACING, _SPACING)

# A wait spins for some tens of microseconds, then offers its core to other processes at every turn.
# A helper that finds no work for a few milliseconds, longer than the gap between steps, sleeps.
_SPINS = 1500
_TURNS_BEFORE_SLEEP = 6000

# Kernels keep their scratch on the stack, several rows of logits at the most. A thread's default
# can be as little as 2 MB, which is what glibc gives under `ulimit -s unlimited`.
_STACK_BYTES = 32 << 20


def launch_words(
    function: int, units: int, live_units: int, tasks_per_unit: int, arguments: list[int]
) -> list[int]:
    return [function, units, live_units, tasks_per_unit, _ARGUMENTS + len(arguments), *arguments]


class ThreadPool:
    def __init__(self, threads: int, addresses: Mapping[Kernel, int]) -> None:
        entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)  # releases the GIL
        self._lead = entry(addresses[lead])
        # Not a tensor: torch aborts if a daemon thread is inside it as the interpreter exits.
        self._shared = array("q", [0] * (_RANGES + threads * _SPACING))
        self._arguments = array("q", [self._shared.buffer_info()[0], threads, 0, 0])
        self._lock = threading.Lock()
        self._alarms = [threading.Event() for _ in range(1, threads)]
        closed = threading.Event()
        # Left in force, because a caller that starts later runs tasks on its own stack too.
        threading.stack_size(_STACK_BYTES)
        for index, alarm in enumerate(self._alarms, start=1):
            args = entry(addresses[assist]), index, self._shared, threads, alarm, closed
            threading.Thread(target=_help, args=args, name=f"kernels-{index}", daemon=True).start()
        weakref.finalize(self, _set_all, [closed, *self._alarms])

    def run(self, launches: "array[int]") -> None:
        """Runs launches, laid end to end, one after another."""
        with self._lock:
            for alarm in self._alarms:
                if not alarm.is_set():
                    alarm.set()
            self._arguments[2], self._arguments[3] = launches.buffer_info()
            self._lead(0, self._arguments.buffer_info()[0])


def _help(
    assist: Callable[[int, int], None],
    thread: int,
    shared: "array[int]",
    threads: int,
    alarm: threading.Event,
    closed: threading.Event,
) -> None:
    arguments = array("q", [shared.buffer_info()[0], threads])
    while not closed.is_set():
        alarm.wait()
        alarm.clear()
        assist(thread, arguments.buffer_info()[0])


def _set_all(events: list[threading.Event]) -> None:
    for event in events:
        event.set()


@intrinsic
def _run_task(_: Any, launch: Any, task: Any) -> Any:
    """`launch` is the address of a launch's words."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words = builder.inttoptr(args[0], I64.as_pointer())
        entry = ir.FunctionType(ir.VoidType(), [I64, words.type]).as_pointer()
        function = builder.inttoptr(builder.load(builder.gep(words, [I64(_FUNCTION)])), entry)
        builder.call(function, [args[1], builder.gep(words, [I64(_ARGUMENTS)])])

    return types.void(types.int64, types.int64), emit


@intrinsic
def _int32_at(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], I32.as_pointer()))

    return types.int32(types.int64), emit


@intrinsic
def _address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(args[0], I64)


@inlined
def _wait(turn: int) -> None:
    if turn < _SPINS:
        pause()
    else:
        sched_yield()


@compiled
def _work(shared: Words, thread: int, threads: int) -> None:
    finished = 0
    for distance in range(threads):
        unclaimed = shared + _RANGES + (thread + distance) % threads * _SPACING
        while True:
            seen = atomic_load(unclaimed)
            first, end = seen & 0xFFFFFFFF, seen >> 32
            if first == end:
                break
            task, rest = (first, seen + 1) if distance == 0 else (end - 1, seen - (1 << 32))
            if compare_and_swap(unclaimed, seen, rest):
                # Read after the claim, which keeps its launch from ending.
                _run_task(shared[_LAUNCH], task)
                finished += 1
    if finished:
        atomic_add(shared + _UNFINISHED, -finished)


@Kernel
def lead(thread: int, shared: Words, threads: int, launches: Words, length: int) -> None:
    atomic_add(shared + _RUNNING, 1)
    offset = 0
    while offset < length:
        launch = launches + offset
        offset += launch[_LENGTH]
        units = launch[_UNITS]
        if launch[_LIVE_UNITS]:
            units = min(units, _int32_at(launch[_LIVE_UNITS]))
        tasks = units * launch[_TASKS_PER_UNIT]
        if tasks == 1:
            _run_task(_address_of(launch), 0)
        elif tasks > 1:
            shared[_LAUNCH], shared[_UNFINISHED] = _address_of(launch), tasks
            for owner in range(threads):
                first, end = tasks * owner // threads, tasks * (owner + 1) // threads
                unclaimed = shared + _RANGES + owner * _SPACING
                # An empty range has no other writer, so this is a store.
                atomic_add(unclaimed, (end << 32 | first) - atomic_load(unclaimed))
            atomic_add(shared + _LAUNCH_COUNT, 1)
            _work(shared, thread, threads)
            turn = 0
            while atomic_load(shared + _UNFINISHED):
                _wait(turn)
                turn += 1
    atomic_add(shared + _RUNNING, -1)


@Kernel
def assist(thread: int, shared: Words, threads: int) -> None:
    """Returns once the pool has been idle for a while."""
    seen, turn = -1, 0
    while turn < _TURNS_BEFORE_SLEEP or atomic_load(shared + _RUNNING):
        launch_count = atomic_load(shared + _LAUNCH_COUNT)
        if launch_count == seen:
            _wait(turn)
            turn += 1
        else:
            _work(shared, thread, threads)
            seen, turn = launch_count, 0
