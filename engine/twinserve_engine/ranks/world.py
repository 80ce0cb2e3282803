"""Rank 0 schedules. It broadcasts each piece of work as integers, and every rank then does it."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from twinserve_common.settings import WorkerSettings
from twinserve_engine.ranks.communicator import STARTUP_TIMEOUT, Communicator
from twinserve_engine.ranks.topology import Topology

HEARTBEAT_SECONDS = 0.5
# Most orders fit in one broadcast of this many words. The rest of a longer one takes a second.
_FIRST_WORDS = 1024

_Procedure = TypeVar("_Procedure", bound=Callable[..., Any])


def join_world(settings: WorkerSettings, device: torch.device) -> None:
    """Does nothing on one rank, or in a process that is already part of a world."""
    if settings.parallelism.tp_size > 1 and not dist.is_initialized():
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            settings.rendezvous,
            STARTUP_TIMEOUT,
            settings.parallelism.tp_size,
            settings.rank,
        )
        # NCCL connects a pair, and allocates for it, on its first send. Doing that now keeps the
        # memory out of the cache's budget, and the delay out of the first handoff.
        probe = torch.zeros(1, device=device)
        if settings.rank:
            dist.recv(probe, 0)
            dist.send(probe, 0)
        else:
            for rank in range(1, settings.parallelism.tp_size):
                dist.send(probe, rank)
                dist.recv(probe, rank)


class World:
    """During start-up all ranks run the same code. Then rank 0 calls `lead`, the rest `follow`."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._procedures: dict[str, Callable[..., Any]] = {"dismiss": lambda: None}
        self._communicators: dict[str, Communicator] = {}
        self._leading = False
        self._last_order = time.monotonic()
        # Tells idle ranks that rank 0 lives, and rank 0 that they do.
        self.heartbeat = self.share("heartbeat", lambda: None)

    def share(self, name: str, procedure: _Procedure) -> _Procedure:
        """Returns a function that, called on the leader, runs `procedure` on every rank.

        Positional arguments are int32 arrays. Keyword arguments reach the leader's run alone.
        """
        if self.topology.size == 1:
            return procedure
        self._procedures[name] = procedure

        def run_everywhere(*arrays: np.ndarray, **leader_only: Any) -> Any:
            if self._leading:
                self._send_order(name, arrays)
            return procedure(*arrays, **leader_only)

        return cast(_Procedure, run_everywhere)

    def communicator(self, owner: str) -> Communicator:
        if owner not in self._communicators:
            self._communicators[owner] = Communicator(self.topology)
        return self._communicators[owner]

    def minimum(self, value: int) -> int:
        """Over all ranks, during start-up."""
        if self.topology.size == 1:
            return value
        least = torch.tensor(value)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        dist.send(tensor, rank)

    def receive(self, into: torch.Tensor, rank: int) -> torch.Tensor:
        dist.recv(into, rank)
        return into

    def lead(self) -> None:
        self._leading = self.topology.size > 1

    def dismiss(self) -> None:
        """Makes `follow` return."""
        self._send_order("dismiss", ())

    def follow(self) -> None:
        name = ""
        while name != "dismiss":
            name, arrays = self._receive_order()
            self._procedures[name](*arrays)

    def start_watchdog(self, seconds: float) -> None:
        """Ends this process when no order has gone through for `seconds`.

        A rank that waits on a stuck one, in a collective or on its GPU, cannot be interrupted.
        Its exit breaks its connections, which takes the other ranks down too.
        """
        self.minimum(0)  # Waits for the slowest rank to finish starting.
        self._last_order = time.monotonic()

        def watch() -> NoReturn:
            while (left := self._last_order + seconds - time.monotonic()) > 0:
                time.sleep(left)
            rank = self.topology.rank
            try:
                print(f"rank {rank}: no progress for {seconds:g} s; exiting", file=sys.stderr)
            finally:  # Whoever read the log may be gone too.
                os._exit(1)

        if self.topology.size > 1:
            threading.Thread(target=watch, daemon=True).start()

    def _send_order(self, name: str, arrays: tuple[np.ndarray, ...]) -> None:
        """An order is its length, its procedure, then each array's rank, shape and values."""
        fields = [field for a in arrays for field in ([a.ndim, *a.shape], a.ravel())]
        length = 2 + sum(map(len, fields))
        padding = np.zeros(max(0, _FIRST_WORDS - length), np.int32)
        head = [length, list(self._procedures).index(name)]
        words = np.concatenate([head, *fields, padding], dtype=np.int32)
        self._broadcast(words[:_FIRST_WORDS])
        self._broadcast(words[_FIRST_WORDS:])

    def _receive_order(self) -> tuple[str, list[np.ndarray]]:
        first = self._broadcast(np.empty(_FIRST_WORDS, np.int32))
        rest = self._broadcast(np.empty(max(0, first[0] - _FIRST_WORDS), np.int32))
        words, arrays = np.concatenate([first, rest])[2 : first[0]], []
        while len(words):
            shape, words = np.split(words[1:], [words[0]])
            values, words = np.split(words, [math.prod(shape)])
            arrays.append(values.reshape(shape))
        return list(self._procedures)[first[1]], arrays

    def _broadcast(self, words: np.ndarray) -> np.ndarray:
        if len(words):
            dist.broadcast(torch.from_numpy(words), src=0)
            self._last_order = time.monotonic()
        return words
