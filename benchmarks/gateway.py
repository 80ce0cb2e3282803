"""What the gateway itself costs, in front of a synthetic worker: python -m benchmarks.gateway

The gateway has one core. The worker and the clients share the others. Linux only.
"""

import argparse
import asyncio
import io
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from multiprocessing.connection import Connection
from typing import Any

import aiohttp
import grpc
import psutil
import uvloop

from twinserve.v1 import worker_pb2 as pb
from twinserve.v1 import worker_pb2_grpc
from twinserve_common.rpc import new_server, open_channel
from twinserve_common.security import ClusterCredentials
from twinserve_common.settings import ClusterSecurity, GatewaySettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS = 256
STREAM_TOKENS = 150
PROMPT_BYTES = 4_000_000
REST_S = 0.005
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
QUESTION = "What is the capital of Norway?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class SyntheticWorker:
    """Each step has one token for every request. A step starts at once on an idle worker."""

    def __init__(self, step_s: float) -> None:
        self._step_s = step_s

    async def Describe(self, request: pb.DescribeRequest, context: object) -> pb.DescribeResponse:
        return pb.DescribeResponse(
            context_length=1 << 22,
            vocab_size=49152,
            page_tokens=16,
            state=pb.DescribeResponse.STATE_SERVING,
            tiers=[pb.TierLoad(role=r, pages=1 << 20, slots=512) for r in ("prefill", "decode")],
        )

    async def Run(self, request: pb.RunRequest, context: object) -> pb.RunResponse:
        return pb.RunResponse()

    async def Generate(
        self, commands: AsyncIterator[pb.DecodeCommand], context: grpc.aio.ServicerContext
    ) -> None:
        remaining: dict[int, int] = {}
        has_work = asyncio.Event()

        async def step_for_ever() -> None:
            while await has_work.wait():
                due = time.perf_counter() + self._step_s
                step = pb.DecodeStep()
                for request_id, count in list(remaining.items()):
                    output = step.outputs.add(request_id=request_id, token_id=1000 + count)
                    remaining[request_id] -= 1
                    if count == 1:
                        output.ending = pb.DecodeOutput.ENDING_LENGTH
                        del remaining[request_id]
                if not remaining:
                    has_work.clear()
                await context.write(step)
                if remaining:
                    await asyncio.sleep(due - time.perf_counter())

        stepping = asyncio.create_task(step_for_ever())
        async for command in commands:
            for add in command.adds:
                remaining[add.request_id] = add.max_tokens
                has_work.set()
            for request_id in command.cancels:
                remaining.pop(request_id, None)
        stepping.cancel()

    Fetch = RecordExperts = None


def run_worker(step_s: float, pipe: Connection) -> None:
    async def serve() -> None:
        worker = SyntheticWorker(step_s)
        server, port = new_server("127.0.0.1", 0)
        worker_pb2_grpc.add_WorkerServicer_to_server(worker, server)
        worker_pb2_grpc.add_PrefillServicer_to_server(worker, server)
        worker_pb2_grpc.add_DecodeServicer_to_server(worker, server)
        await server.start()
        pipe.send(f"127.0.0.1:{port}")
        await server.wait_for_termination()

    uvloop.run(serve())


def run_gateway(core: int, worker_address: str, pipe: Connection) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {core})
    from twinserve_gateway.server import Gateway

    async def serve() -> None:
        gateway = await Gateway.open(GatewaySettings(MODEL, port=0, grpc_port=0))
        await gateway.start(owns_process=True)
        await gateway.pool.update({"synthetic": worker_address})
        await gateway.pool.wait_until_all_answer()
        pipe.send(gateway.port)
        await asyncio.Future()

    uvloop.run(serve())


async def stream(http: aiohttp.ClientSession, path: str, **fields: object) -> tuple[float, int]:
    """Seconds to the first token, and the number of chunks."""
    body = json.dumps({"stream": True, "stop": ["\n\nUser:"], **fields})
    start = time.perf_counter()
    async with http.post(path, data=body, raise_for_status=True) as response:
        head = await response.content.readany()
        first_s = time.perf_counter() - start
        events = head + await response.content.read()
    assert b'"finish_reason":"length"' in events, events[-300:]
    return first_s, events.count(b"data: {")


async def first_token(http: aiohttp.ClientSession, worker_address: str) -> bool:
    """Against making the same two calls to the worker directly. The routes take turns."""
    times: dict[str, list[float]] = {"direct": [], COMPLETIONS: [], CHAT: []}
    async with open_channel(worker_address, ClusterCredentials(ClusterSecurity())) as channel:
        decode = worker_pb2_grpc.DecodeStub(channel).Generate()
        prefill = worker_pb2_grpc.PrefillStub(channel)
        for _ in range(200):
            await asyncio.sleep(REST_S)
            start = time.perf_counter()
            run = prefill.Run(pb.RunRequest(token_ids=range(36)))
            await decode.write(pb.DecodeCommand(adds=[{"token_ids": range(37), "max_tokens": 1}]))
            await decode.read()
            await run
            times["direct"].append(time.perf_counter() - start)
            for path, fields in (COMPLETIONS, {"prompt": QUESTION}), (CHAT, {"messages": MESSAGES}):
                await asyncio.sleep(REST_S)
                times[path].append((await stream(http, path, **fields, max_tokens=1))[0])
    medians = {name: 1000 * statistics.median(each) for name, each in times.items()}
    direct = medians.pop("direct")
    for path, median in medians.items():
        print(f"First token of {path}: {median - direct:.2f} ms more than {direct:.2f} ms direct")
    return max(medians.values()) - direct < 3


async def relay(http: aiohttp.ClientSession, gateway: psutil.Process) -> bool:
    start, cpu_start = time.perf_counter(), sum(gateway.cpu_times()[:2])
    replies = await asyncio.gather(
        *(stream(http, CHAT, messages=MESSAGES, max_tokens=STREAM_TOKENS) for _ in range(STREAMS))
    )
    wall_s, cpu_s = time.perf_counter() - start, sum(gateway.cpu_times()[:2]) - cpu_start
    tokens, chunks = STREAMS * STREAM_TOKENS, sum(count for _, count in replies)
    print(
        f"{STREAMS} streams: {tokens / wall_s:.0f} tokens/s, {tokens / chunks:.2f} tokens a chunk, "
        f"{cpu_s / wall_s:.0%} of a core, {1e6 * cpu_s / tokens:.0f} us a token"
    )
    return tokens / wall_s >= 10_000


async def health_while_tokenising(http: aiohttp.ClientSession, path: str, body: object) -> bool:
    async def send(data: bytes) -> int:
        async with http.post(path, data=io.BytesIO(data), raise_for_status=True) as response:
            return (await response.json())["usage"]["prompt_tokens"]

    sending, times = asyncio.create_task(send(json.dumps(body).encode())), []
    while not sending.done():
        start = time.perf_counter()
        async with http.get("/health", raise_for_status=True) as response:
            await response.read()
        times.append(1000 * (time.perf_counter() - start))
        await asyncio.sleep(0.005)
    print(f"/health during {await sending} tokens to {path}: at worst {max(times):.0f} ms")
    return max(times) < 100


async def measure(port: int, worker_address: str, gateway: psutil.Process) -> bool:
    words = ["The", "keeper", "logs", "wind,", "rain", "and", "fog", "at", "dawn.", "Lighthouses"]
    text = " ".join(random.Random(0).choices(words, k=PROMPT_BYTES // 4))[:PROMPT_BYTES]
    long_chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as http:
        met = [
            await first_token(http, worker_address),
            await relay(http, gateway),
            await health_while_tokenising(http, COMPLETIONS, {"prompt": text}),
            await health_while_tokenising(http, CHAT, long_chat),
        ]
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=15, help="the worker's time for a step")
    step_s = parser.parse_args().step_ms / 1000
    core, *others = os.sched_getaffinity(0)
    os.sched_setaffinity(0, others or {core})
    context = multiprocessing.get_context("spawn")

    def start(target: Callable[..., None], *arguments: object) -> tuple[int | None, Any]:
        """Its pid and what it reports. It ends when this process does."""
        ours, theirs = context.Pipe()
        process = context.Process(target=target, args=(*arguments, theirs), daemon=True)
        process.start()
        theirs.close()
        return process.pid, ours.recv()

    _, address = start(run_worker, step_s)
    pid, port = start(run_gateway, core, address)
    if not uvloop.run(measure(port, address, psutil.Process(pid))):
        sys.exit("Missed a target: 3 ms to the first token, 10,000 tokens/s, or 100 ms to /health")


if __name__ == "__main__":
    main()
