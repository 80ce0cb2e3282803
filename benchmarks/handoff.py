"""Hands a Kimi-Linear-sized cache between two processes, against a bare socket on the same link.

python -m benchmarks.handoff [grpc|nixl]
"""

import argparse
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvloop

from benchmarks.handoff_ends import (
    CHUNK_TOKENS,
    TOKENS,
    DecodeEnd,
    PrefillProcess,
    holds_the_seeded_cache,
    load_pool,
    prefill_process,
    running,
)
from twinserve_engine.loading import LoadedModel

_ROUNDS = 11
_STEP_SECONDS = 0.05
_TARGETS = {"grpc": 0.2, "nixl": 0.5}
_BARE_SENDER = """
import socket, sys
link, data = socket.create_connection(("127.0.0.1", sys.argv[1])), b"x" * int(sys.argv[2])
while link.recv(1):
    link.sendall(data)
"""


@contextmanager
def bare_socket(size: int) -> Iterator[Callable[[], float]]:
    """Yields a function that times one sendall from another process into one ready buffer."""
    buffer = bytearray(size)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", _BARE_SENDER, str(listener.getsockname()[1]), str(size)]
        with subprocess.Popen(command), listener.accept()[0] as link:

            def measure() -> float:
                started = time.monotonic()
                link.send(b"?")
                if link.recv_into(buffer, size, socket.MSG_WAITALL) != size:
                    raise RuntimeError("the bare socket closed early")
                return time.monotonic() - started

            yield measure


async def measure(transport: str, loaded: LoadedModel, prefill: PrefillProcess) -> None:
    layout, allocator = loaded.pool.layout, loaded.pool.allocator
    size = TOKENS * layout.token_bytes + layout.slot_bytes
    decode = DecodeEnd(loaded, prefill.address, one_sided=transport == "nixl")
    ours, bare = [], []
    async with running(decode.engine):
        prefill.set_step_seconds(0)
        with bare_socket(size) as time_bare_socket:
            for _ in range(1 + _ROUNDS):
                bare.append(time_bare_socket())
                started = time.monotonic()
                allocator.release(await decode.fetch())
                ours.append(time.monotonic() - started)
        prefill.set_step_seconds(_STEP_SECONDS)
        lease = await decode.fetch()
        finished, prefill_ended = time.monotonic(), prefill.last_step_ended()
    if not holds_the_seeded_cache(loaded, lease):
        raise RuntimeError("decode's pool differs from prefill's")
    allocator.release(lease)
    # The first round connects, and touches the pool's memory for the first time.
    rate, bare_rate = (size / statistics.median(times[1:]) / 1e6 for times in (ours, bare))
    left = sum(count for written, count in decode.writes if written > prefill_ended)
    least = CHUNK_TOKENS * layout.token_bytes + layout.slot_bytes
    print(
        f"{transport}: {size / 1e6:.1f} MB at {rate:.0f} MB/s, {rate / bare_rate:.2f} of a bare "
        f"socket's {bare_rate:.0f} MB/s (target {_TARGETS[transport]})\n"
        f"  when prefill ends {left / 1e6:.1f} MB is left, which takes "
        f"{(finished - prefill_ended) * 1e3:.0f} ms; the last chunk and the state are "
        f"{least / 1e6:.1f} MB"
    )


async def main(transports: list[str]) -> None:
    loaded = load_pool()
    with prefill_process(one_sided="nixl" in transports) as prefill:
        for transport in transports:
            await measure(transport, loaded, prefill)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transport", nargs="?", choices=_TARGETS, help="by default, both")
    chosen = parser.parse_args().transport
    uvloop.run(main([chosen] if chosen else list(_TARGETS)))
