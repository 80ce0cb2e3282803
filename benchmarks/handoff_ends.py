"""Both ends of a handoff, with pools the size of Kimi-Linear's and no prompt ever computed."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import uvloop

from twinserve.v1 import worker_pb2, worker_pb2_grpc
from twinserve_common.mailbox import Mailbox
from twinserve_common.rpc import new_server, open_channel
from twinserve_common.security import ClusterCredentials
from twinserve_common.settings import ClusterSecurity, WorkerSettings
from twinserve_engine.cache.allocator import Lease
from twinserve_engine.cache.layout import Part
from twinserve_engine.loading import LoadedModel, load_model
from twinserve_engine.loop import EngineLoop, LaunchedStep
from twinserve_engine.telemetry import WorkerTelemetry
from twinserve_engine.transport.grpc_fetcher import GrpcTransport
from twinserve_engine.transport.interface import Fetch
from twinserve_prefill.pacing import WorkModel
from twinserve_prefill.prefix_cache import PrefixCache
from twinserve_prefill.scheduler import PrefillScheduler
from twinserve_prefill.servicer import PrefillServicer

TOKENS = 8192
CHUNK_TOKENS = 1024
_SMALL_WEIGHTS = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "first_k_dense_replace": 27,
}
# A CPU's cache is fp32, so half the channels make the bytes of the real model's bf16.
_HALF_WIDTH = {"kv_lora_rank": 256, "qk_rope_head_dim": 32}


def load_pool() -> LoadedModel:
    config = json.loads((Path(__file__).parent / "gpu/configs/kimi-linear-48b.json").read_text())
    config["linear_attn_config"]["short_conv_kernel_size"] = 3
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | _SMALL_WEIGHTS | _HALF_WIDTH))
        return load_model(
            WorkerSettings(
                folder,
                load_format="dummy",
                device="cpu",
                max_running_requests=4,
                max_total_tokens=4 * TOKENS,
            )
        )


def seeded_cache(loaded: LoadedModel) -> Iterator[tuple[Part, torch.Tensor]]:
    layout, random = loaded.pool.layout, np.random.default_rng(0)
    for part in layout.parts(0, TOKENS, with_state=True):
        values = random.random(layout.part_bytes(part) // 4, np.float32)
        yield part, torch.from_numpy(values.view(np.uint8))


@dataclass(frozen=True)
class PrefillProcess:
    process: subprocess.Popen
    address: str

    def set_step_seconds(self, seconds: float) -> None:
        self._ask(seconds)

    def last_step_ended(self) -> float:
        """By `time.monotonic`, which the processes of one machine share."""
        return float(self._ask(""))

    def _ask(self, line: object) -> str:
        print(line, file=self.process.stdin, flush=True)
        return self.process.stdout.readline()


@contextmanager
def prefill_process(one_sided: bool) -> Iterator[PrefillProcess]:
    command = [sys.executable, __file__, "nixl" if one_sided else "grpc"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield PrefillProcess(process, f"127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.kill()


class DecodeEnd(GrpcTransport):
    """The real fetcher, with the gateway's call to prefill and a log of what it writes."""

    def __init__(self, loaded: LoadedModel, address: str, one_sided: bool) -> None:
        credentials = ClusterCredentials(ClusterSecurity())
        self.engine, self.address = EngineLoop(), address
        super().__init__(loaded, self.engine, credentials, one_sided)
        self.writes: list[tuple[float, int]] = []

    def begin(self, tokens: int = TOKENS) -> tuple[Fetch, Mailbox[str | None]]:
        outcome: Mailbox[str | None] = Mailbox()
        lease = self._loaded.pool.allocator.lease("decode", tokens)
        fetch = Fetch(int.from_bytes(os.urandom(8)), self.address, tokens, lease, outcome.put)
        request = worker_pb2.RunRequest(request_id=fetch.request_id, token_ids=[0] * tokens)
        # A call that nothing refers to is cancelled.
        channel = open_channel(self.address, self._credentials)
        self._run = worker_pb2_grpc.PrefillStub(channel).Run(request)
        self.start(fetch)
        return fetch, outcome

    async def fetch(self) -> Lease:
        fetch, outcome = self.begin()
        if error := await outcome.get():
            raise RuntimeError(error)
        return fetch.lease

    def _write(self, fetch: Fetch, part: Part, staged: torch.Tensor) -> None:
        super()._write(fetch, part, staged)
        self.writes.append((time.monotonic(), len(staged)))


@asynccontextmanager
async def running(engine: EngineLoop, *tiers: "_IdleTier") -> AsyncIterator[None]:
    thread = asyncio.create_task(asyncio.to_thread(engine.run, tiers))
    try:
        yield
    finally:
        engine.stop()
        await thread


def holds_the_seeded_cache(loaded: LoadedModel, lease: Lease) -> bool:
    return all(loaded.pool.read(lease, part).equal(data) for part, data in seeded_cache(loaded))


class _IdleTier:
    """The real scheduler, with a sleep in the place of each forward pass."""

    def __init__(self, loaded: LoadedModel) -> None:
        allocator = loaded.pool.allocator
        cache = PrefixCache(allocator, loaded.pool, 0)
        self.scheduler = PrefillScheduler(allocator, cache, CHUNK_TOKENS, WorkModel())
        self.step_seconds = self.step_ended = 0.0
        self._device = loaded.device

    def launch(self, finish_launched: object) -> LaunchedStep | None:
        if not (chunks := self.scheduler.next_chunks()):
            return None
        time.sleep(self.step_seconds)
        self.step_ended = time.monotonic()
        for prompt in self.scheduler.hand_over(chunks):
            prompt.on_end(None)
        return LaunchedStep(self._device.mark(), lambda: None)


async def _serve_prefill(one_sided: bool) -> None:
    loaded, engine = load_pool(), EngineLoop()
    # The lowest pages and slot go first, so a request that runs alone gets these again.
    allocator = loaded.pool.allocator
    lease = allocator.lease("seed", TOKENS)
    allocator.grow(lease, TOKENS)
    for part, data in seeded_cache(loaded):
        loaded.pool.write(lease, part, data)
    allocator.release(lease)
    tier = _IdleTier(loaded)
    server, port = new_server("127.0.0.1", 0)
    servicer = PrefillServicer(
        loaded, engine, tier.scheduler, WorkerTelemetry("prefill"), False, one_sided
    )
    worker_pb2_grpc.add_PrefillServicer_to_server(servicer, server)
    await server.start()
    print(port, flush=True)
    async with running(engine, tier):
        while line := await asyncio.to_thread(sys.stdin.readline):
            tier.step_seconds = float(line.strip() or tier.step_seconds)
            print(tier.step_ended, flush=True)


if __name__ == "__main__":
    uvloop.run(_serve_prefill(one_sided=sys.argv[1] == "nixl"))
