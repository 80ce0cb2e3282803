"""Sends mixed requests through kills, freezes, drains, Redis restarts and disconnects.

Every answer must equal a calm run's, bit for bit, and the workers must end up holding nothing.

    python -m benchmarks.chaos --requests 2000
"""

import argparse
import itertools
import json
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from benchmarks.local_cluster import TINY_TOKENS, LocalCluster, Member, running
from tests.support.server import wait_until

# Small enough for chunking, preemption and eviction to happen all the time.
WORKER_FLAGS = "--max-total-tokens", 1024, "--chunked-prefill-size", 64, "--drain-timeout", 1
FAULTS = "kill", "freeze", "drain"
CLIENTS = 24
_FREEZE_S = 7
_DISCONNECT_SHARE = 0.1

Body = dict[str, Any]


@dataclass
class Outcome:
    requests: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    slowest_seconds: float = 0
    seconds_to_idle: float = 0


def mixed_requests(count: int, seed: int) -> list[Body]:
    rng = random.Random(seed)
    prefixes = [rng.choices(TINY_TOKENS, k=length) for length in (0, 0, 40, 130)]
    return [
        {
            "prompt": rng.choice(prefixes) + rng.choices(TINY_TOKENS, k=rng.choice([1, 9, 70])),
            "max_tokens": rng.choice([1, 2, 12, 30, 90]),
            "temperature": rng.choice([0, 0.7, 1.3]),
            "top_p": rng.choice([1, 0.9]),
            "top_k": rng.choice([0, 20]),
            "seed": rng.getrandbits(32),
            "ignore_eos": rng.random() < 0.5,
            "logprobs": rng.choice([0, 2]),
            "stream": rng.random() < 0.5,
        }
        for _ in range(count)
    ]


def ask(http: httpx.Client, body: Body) -> list[Any]:
    """Each token with its logprobs, then the finish reason and the token count."""
    if body.get("stream"):
        body = body | {"stream_options": {"include_usage": True}}
    response = http.post("/v1/completions", json=body)
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    if errors := [event["error"]["message"] for event in events if "error" in event]:
        raise RuntimeError(errors[0])
    choices = [choice for event in events for choice in event["choices"]]
    columns = "tokens", "token_logprobs", "top_logprobs"
    rows = (zip(*(c["logprobs"][name] for name in columns), strict=True) for c in choices)
    ending = choices[-1]["finish_reason"], events[-1]["usage"]["completion_tokens"]
    return [*map(list, itertools.chain(*rows)), *ending]


def abandon(http: httpx.Client, body: Body, seconds: float) -> None:
    """Hangs up after `seconds` of silence, or at the first token."""
    with (
        suppress(httpx.TimeoutException),
        http.stream("POST", "/v1/completions", json=body, timeout=seconds) as response,
    ):
        next(response.iter_raw())


def run_calmly(cluster: LocalCluster, bodies: Sequence[Body]) -> list[list[Any]]:
    """With a salt each, so that nothing comes from the prefix cache."""
    salted = (body | {"cache_salt": f"calm {index}"} for index, body in enumerate(bodies))
    with ThreadPoolExecutor(CLIENTS // 2) as clients:
        return list(clients.map(lambda body: ask(cluster.http, body), salted))


def run_chaos(
    cluster: LocalCluster, bodies: Sequence[Body], calm: Sequence[list[Any]], seed: int
) -> Outcome:
    """Repeats the requests, if need be, until each tier has suffered each kind of fault."""
    outcome, lock, indexes = Outcome(), threading.Lock(), itertools.count()
    all_sent = threading.Event()

    def rounds(faults: Sequence[str], rng: random.Random) -> Iterator[str]:
        yield from rng.sample(faults, len(faults))
        while not all_sent.is_set():
            yield rng.choice(faults)

    def disturb(part: str, victims: Sequence[Member], faults: Sequence[str]) -> None:
        rng = random.Random(f"{seed} {part}")
        for fault in rounds(faults, rng):
            # Restarted workers need Redis to be up now and then.
            time.sleep(rng.uniform(0.5, 1.5) * (5 if part == "redis" else 1))
            _inflict(cluster, rng.choice(victims), fault)
            with lock:
                outcome.faults[f"{part} {fault}"] += 1

    def send(disturbers: Iterable[Any]) -> None:
        while (index := next(indexes)) < len(bodies) or not all(d.done() for d in disturbers):
            if index >= len(bodies):
                all_sent.set()
            body, rng = bodies[index % len(bodies)], random.Random(f"{seed} {index}")
            if disconnects := rng.random() < _DISCONNECT_SHARE:
                abandon(cluster.http, body, rng.uniform(0.01, 0.2))
            started, problem = time.monotonic(), None
            try:
                if ask(cluster.http, body) != calm[index % len(bodies)]:
                    problem = "its answer differs"
            except (RuntimeError, httpx.HTTPError) as error:
                problem = repr(error)
            with lock:
                outcome.requests += 1
                outcome.faults["disconnect"] += disconnects
                outcome.slowest_seconds = max(outcome.slowest_seconds, time.monotonic() - started)
                outcome.problems += [f"request {index}: {problem}"] if problem else []

    with ThreadPoolExecutor(CLIENTS + 3) as threads:
        disturbers = [threads.submit(disturb, *tier, FAULTS) for tier in cluster.workers.items()]
        disturbers.append(threads.submit(disturb, "redis", [cluster.redis], ["kill", "freeze"]))
        for task in [threads.submit(send, disturbers) for _ in range(CLIENTS)] + disturbers:
            task.exception()
            all_sent.set()
            task.result()
    ended = time.monotonic()
    wait_until(cluster.is_idle)
    outcome.seconds_to_idle = time.monotonic() - ended
    return outcome


def _inflict(cluster: LocalCluster, victim: Member, fault: str) -> None:
    """Returns when the victim is back."""
    if fault == "freeze":
        victim.freeze()
        time.sleep(_FREEZE_S)
        victim.thaw()
    else:
        if fault == "kill":
            victim.kill()
        elif status := victim.drain():
            raise RuntimeError(f"{victim.log.stem} drained with status {status}")
        if victim is cluster.redis:
            time.sleep(2)
        victim.start()
        victim.wait_until_ready()
    if victim is not cluster.redis:
        cluster.wait_until_serving(victim)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calm", type=Path, help="keeps the calm run's answers for later runs")
    arguments = parser.parse_args()
    bodies = mixed_requests(arguments.requests, arguments.seed)
    with running(*["prefill", "decode"] * 2, flags=WORKER_FLAGS) as cluster:
        saved = arguments.calm or cluster.folder / "calm.json"
        if not saved.exists():
            saved.write_text(json.dumps(run_calmly(cluster, bodies)))
        outcome = run_chaos(cluster, bodies, json.loads(saved.read_text()), arguments.seed)
    print(json.dumps(vars(outcome), indent=2))
    sys.exit(bool(outcome.problems) or outcome.seconds_to_idle > 2)


if __name__ == "__main__":
    main()
