import asyncio

from tests.support.local_engine import LocalEngine
from twinserve.v1.worker_pb2 import AddRequest, DecodeCommand
from twinserve_decode import servicer
from twinserve_engine.loop import EngineLoop
from twinserve_engine.telemetry import WorkerTelemetry


class FullWindow:
    """A call whose peer has stopped reading."""

    async def write(self, message):
        await asyncio.Future()


def test_decode_drops_the_requests_of_a_gateway_that_stops_reading(tiny, monkeypatch):
    monkeypatch.setattr(servicer, "UNREAD_SECONDS", 0.01)
    local, engine = LocalEngine(tiny("llama")[1]), EngineLoop()
    add = AddRequest(token_ids=[5], prompt_length=1, max_tokens=2000, choice={"top_p": 1})

    async def commands():
        yield DecodeCommand(adds=[add])
        await asyncio.Future()

    async def most_pages_in_use():
        decode = servicer.DecodeServicer(
            local.loaded, engine, local.decode.scheduler, None, WorkerTelemetry("decode")
        )
        call, pages = asyncio.create_task(decode.Generate(commands(), FullWindow())), []
        for _ in range(100):
            engine.turn([local.decode])
            pages.append(local.decode.load().pages_in_use)
            await asyncio.sleep(0.001)
        assert call.done() and pages[-1] == 0
        return max(pages)

    assert asyncio.run(most_pages_in_use()) > 0
