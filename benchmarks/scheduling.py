"""The time to schedule a step with 256 requests running and 1,000 waiting, with no model.

    python -m benchmarks.scheduling

Requests keep ending and arriving. Their sizes are random, and half share one of four prefixes.
"""

import itertools
import random
import time
from collections.abc import Callable

import numpy as np

from tests.schedulers.states import States
from twinserve_common.prefixes import prefix_digests
from twinserve_decode.request import DecodeRequest, Output, TokenChoice
from twinserve_decode.scheduler import DecodeScheduler
from twinserve_decode.staging import StagedStep
from twinserve_engine.cache.allocator import Allocator, Lease
from twinserve_engine.tokens import ScoredToken
from twinserve_engine.transport.local import LocalTransport
from twinserve_kernels.batch import PAGE_SIZE
from twinserve_prefill.pacing import WorkModel
from twinserve_prefill.prefix_cache import PrefixCache
from twinserve_prefill.scheduler import PrefillScheduler, Prompt

RUNNING, WAITING, PAGES, CHUNK_TOKENS, STEPS = 256, 1_000, 40_000, 2_048, 1_000


class Traffic:
    def __init__(self) -> None:
        self.rng, self.ids = random.Random(0), itertools.count()
        self.allocator = Allocator(PAGES, RUNNING, PAGE_SIZE)
        cache = PrefixCache(self.allocator, States(0), PAGES)
        self.prefill = PrefillScheduler(self.allocator, cache, CHUNK_TOKENS, WorkModel())

    def submit_prompt(self) -> tuple[int, list[int]]:
        rng, request_id = self.rng, next(self.ids)
        shared = [rng.randrange(4)] * rng.choice([0, 500])
        tokens = shared + rng.choices(range(30_000), k=rng.randrange(100, 1_500))
        digests = prefix_digests(tokens[:-2], b"", PAGE_SIZE)
        self.prefill.submit(request_id, Prompt(tokens[:-1], lambda error: None, digests))
        return request_id, tokens

    def prefill_step(self) -> None:
        self.prefill.hand_over(self.prefill.next_chunks())


class RemoteDecode:
    """A receiver that always keeps up."""

    lent = None

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def has_room(self) -> bool:
        return True

    def send(self, lease: Lease, start: int, end: int) -> None:
        pass


def time_steps(name: str, top_up: Callable[[], None], step: Callable[[], None]) -> None:
    """The first steps fill the slots and the cache, and are not counted."""
    times = []
    for _ in range(2 * STEPS):
        top_up()
        started_at = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - started_at))
    mean, p99 = np.mean(times[STEPS:]), np.percentile(times[STEPS:], 99)
    print(f"{name:9} mean {mean:.2f} ms, p99 {p99:.2f} ms")


def time_prefill() -> None:
    traffic = Traffic()

    def top_up() -> None:
        while traffic.prefill.running + traffic.prefill.waiting < RUNNING + WAITING:
            request_id, tokens = traffic.submit_prompt()
            traffic.prefill.attach(request_id, RemoteDecode(len(tokens) - 1))

    time_steps("prefill", top_up, traffic.prefill_step)


def time_embedded() -> None:
    traffic = Traffic()
    decode = DecodeScheduler(traffic.allocator, LocalTransport(traffic.prefill))
    sampled, choice = [ScoredToken(7, 0.0)] * RUNNING, TokenChoice(temperature=1)

    def deliver(outputs: list[Output]) -> None:
        pass

    def top_up() -> None:
        while decode.running + decode.waiting < RUNNING + WAITING:
            request_id, tokens = traffic.submit_prompt()
            lengths = len(tokens), traffic.rng.randrange(100, 900)
            decode.add(
                DecodeRequest(request_id, tokens, *lengths, frozenset(), choice, "", deliver)
            )

    def step() -> None:
        if rows := decode.next_rows():
            StagedStep(rows, 1, lambda count: RUNNING)
            decode.complete(rows, sampled[: len(rows)])
        traffic.prefill_step()

    time_steps("embedded", top_up, step)


if __name__ == "__main__":
    time_prefill()
    time_embedded()
