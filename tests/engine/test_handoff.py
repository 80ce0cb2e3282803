"""Handoffs from a prefill process, over each transport."""

import asyncio
import functools
import importlib.util
import os
import signal

import grpc
import psutil
import pytest
import uvloop

from benchmarks.handoff_ends import (
    DecodeEnd,
    holds_the_seeded_cache,
    load_pool,
    prefill_process,
    running,
)
from tests.support.local_engine import LocalEngine
from tests.support.server import SPLIT, serve
from twinserve.v1.worker_pb2_grpc import PrefillStub
from twinserve_common.security import ClusterCredentials
from twinserve_common.settings import ClusterSecurity
from twinserve_engine.transport import grpc_fetcher, nixl
from twinserve_engine.transport.peers import Peers

HAS_NIXL = bool(os.environ.get("CI") or importlib.util.find_spec("nixl"))
needs_nixl = pytest.mark.skipif(not HAS_NIXL, reason="the nixl extra is not installed")
each_transport = pytest.mark.parametrize(
    "one_sided", [pytest.param(False, id="grpc"), pytest.param(True, id="nixl", marks=needs_nixl)]
)


def on_an_event_loop(test):
    return functools.wraps(test)(
        lambda **fixtures: uvloop.run(asyncio.wait_for(test(**fixtures), 60))
    )


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.fixture(scope="module")
def loaded():
    return load_pool()


@pytest.fixture(scope="module")
def prefill():
    with prefill_process(one_sided=HAS_NIXL) as process:
        yield process


async def check_a_whole_fetch(loaded, decode):
    allocator, pool = loaded.pool.allocator, loaded.pool
    stale = allocator.lease("stale", 8192)
    allocator.grow(stale, 8192)
    for part in pool.layout.parts(0, 8192, with_state=True):
        pool.write(stale, part, pool.read(stale, part).zero_())
    allocator.release(stale)
    lease = await decode.fetch()
    assert holds_the_seeded_cache(loaded, lease)
    allocator.release(lease)


@each_transport
@on_an_event_loop
async def test_every_byte_arrives_by_the_chosen_way(loaded, prefill, one_sided, monkeypatch):
    lent, accept = [], grpc_fetcher.FrameOrder.accept

    def watch(order, frame, data):
        lent.append(not frame.data)
        return accept(order, frame, data)

    monkeypatch.setattr(grpc_fetcher.FrameOrder, "accept", watch)
    decode = DecodeEnd(loaded, prefill.address, one_sided)
    async with running(decode.engine):
        await check_a_whole_fetch(loaded, decode)
    assert set(lent) == {one_sided}


@needs_nixl
def test_nixl_listens_on_no_port(prefill):
    connections = psutil.Process(prefill.process.pid).net_connections()
    ports = {each.laddr.port for each in connections if not each.raddr}
    assert ports == {int(prefill.address.split(":")[1])}


@each_transport
@on_an_event_loop
async def test_a_stalled_engine_stops_the_frames(loaded, prefill, one_sided, monkeypatch):
    monkeypatch.setattr(grpc_fetcher, "MAX_UNWRITTEN_FRAMES", 3)
    decode = DecodeEnd(loaded, prefill.address, one_sided)
    fetch, outcome = decode.begin()
    await until(decode._room.locked)
    await asyncio.sleep(0.2)
    decode.engine._commands.put(None)
    waiting = list(iter(decode.engine._commands.get, None))
    assert len(waiting) == 3
    for write in waiting:
        write()
    async with running(decode.engine):
        assert await outcome.get() is None
    loaded.pool.allocator.release(fetch.lease)


@each_transport
@on_an_event_loop
async def test_cancelling_needs_no_answer_from_a_frozen_worker(loaded, prefill, one_sided):
    decode = DecodeEnd(loaded, prefill.address, one_sided)
    async with running(decode.engine):
        fetch, _ = decode.begin()
        await until(lambda: decode.writes)
        prefill.process.send_signal(signal.SIGSTOP)
        try:
            decode.engine.post(decode.cancel, fetch.request_id)
            decode.engine.post(loaded.pool.allocator.release, fetch.lease)
            await until(lambda: not decode._peers._by_address[prefill.address].fetches)
            await until(lambda: decode._room._value == grpc_fetcher.MAX_UNWRITTEN_FRAMES)
        finally:
            prefill.process.send_signal(signal.SIGCONT)
        loaded.pool.allocator.release(await decode.fetch())
        await check_a_whole_fetch(loaded, decode)


@needs_nixl
@on_an_event_loop
async def test_lending_never_waits_for_a_buffer(loaded, monkeypatch):
    monkeypatch.setattr(nixl, "_LENDING_BUFFERS", 1)
    lender, data = nixl.NixlLender(loaded.pool.layout), bytearray(b"part")
    buffer = lender.lend(data)
    assert lender.lend(data) is None
    lender.take_back(buffer)
    assert bytes(lender.lend(data)[:4]) == data


@on_an_event_loop
async def test_a_channel_closes_once_it_lies_idle(prefill):
    peers = Peers(ClusterCredentials(ClusterSecurity()), None, idle_seconds=0)
    with peers.use(prefill.address) as first:
        pass
    with peers.use(prefill.address) as peer:
        await peer.channel.channel_ready()
        assert peer is first
    await peer.expiry
    with pytest.raises(grpc.aio.UsageError, match="closed"):
        PrefillStub(peer.channel).Fetch()
    assert not peers._by_address


@needs_nixl
@on_an_event_loop
async def test_a_connection_that_expired_is_made_again(loaded, prefill):
    decode = DecodeEnd(loaded, prefill.address, one_sided=True)
    decode._peers._idle_seconds = 0
    async with running(decode.engine):
        loaded.pool.allocator.release(await decode.fetch())
        await until(lambda: not decode._peers._by_address)
        await check_a_whole_fetch(loaded, decode)


@needs_nixl
@on_an_event_loop
async def test_a_read_from_a_dead_worker_fails_only_its_fetch(loaded, prefill):
    with prefill_process(one_sided=True) as doomed:
        decode = DecodeEnd(loaded, doomed.address, one_sided=True)
        read = decode._reader.read

        async def kill_then_read(*arguments):
            if decode.writes:
                doomed.process.kill()
                doomed.process.wait()
            await read(*arguments)

        decode._reader.read = kill_then_read
        async with running(decode.engine):
            fetch, outcome = decode.begin()
            assert "NIXL read from prefill failed" in await outcome.get()
            loaded.pool.allocator.release(fetch.lease)
            decode.address = prefill.address
            await check_a_whole_fetch(loaded, decode)


@needs_nixl
def test_a_split_server_on_nixl_gives_the_same_bits(tiny):
    _, folder = tiny("kimi_linear")
    prompt = list(range(3, 60))
    flags = "--kv-transport", "nixl", "--chunked-prefill-size", 8, "--cluster-token", "secret"
    with serve(folder, *SPLIT, *flags) as server:
        served = server.complete(prompt, 8)
        for worker in server.workers():
            maps = psutil.Process(worker["pid"]).memory_maps()
            assert any("libnixl" in mapped.path for mapped in maps)
        server.wait_until_idle()
    local = LocalEngine(folder).generate(prompt, 8, temperature=0)
    assert served.token_ids == [token.token_id for token in local]
    assert served.logprobs == [token.logprob for token in local]
