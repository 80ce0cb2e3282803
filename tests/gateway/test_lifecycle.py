import subprocess
import sys

import grpc
import pytest

from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import Stack, events, eventually
from tests.gateway.vocabularies import write_sentencepiece
from twinserve.v1.inference_pb2 import GenerateRequest
from twinserve_common.errors import StartupError


def test_requests_get_503_until_the_workers_are_known(bare_model):
    with Stack(bare_model, ScriptedWorker(), start=False) as stack:
        assert stack.http.get("/health").status_code == stack.complete().status_code == 503
        stack.start()
        assert stack.http.get("/health").status_code == stack.complete().status_code == 200


def test_a_missing_tier_is_a_startup_error(bare_model):
    with (
        Stack(bare_model, ScriptedWorker(["decode"]), start=False) as stack,
        pytest.raises(StartupError, match="no prefill worker"),
    ):
        stack.start()


@pytest.mark.parametrize("name", ["port", "grpc_port"])
def test_a_taken_port_is_reported_before_the_model_is_read(split, tmp_path_factory, name):
    port = getattr(split.gateway, name)
    with pytest.raises(StartupError, match=f"cannot listen .*:{port}"):
        split.make_gateway(tmp_path_factory.mktemp("empty"), **{name: port})


def test_stopping_without_starting_frees_the_ports(split, bare_model):
    first = split.make_gateway(bare_model)
    split.run(first.stop())
    split.run(split.make_gateway(bare_model, first.port, first.grpc_port).stop())


def test_stopping_ends_open_requests_with_an_error(split, caplog):
    _, decode = split.workers
    decode.stall_at = 0
    call = split.grpc.Generate(GenerateRequest(prompt_token_ids=[5]))
    with split.send_raw(b"{", content_length=99), split.stream() as response:
        eventually(lambda: len(decode.decoding) == 2)
        split.run(split.gateway.stop())
        (event,) = events(response.iter_lines())
    assert event["error"]["message"] == call.details() == "the server is shutting down"
    assert call.code() == grpc.StatusCode.UNAVAILABLE
    split.wait_until_idle()
    assert not caplog.records


def test_a_gateway_is_silent_and_leaves_torch_and_signals_alone(tmp_path):
    program = """
import asyncio, signal, sys, uvloop
from twinserve_common.settings import GatewaySettings
from twinserve_gateway.server import Gateway

async def main():
    gateway = Gateway(GatewaySettings(sys.argv[1], port=0, grpc_port=0))
    await asyncio.sleep(0.05)
    assert gateway.can_chat and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    await gateway.stop()

uvloop.run(main())
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", program, str(write_sentencepiece(tmp_path))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
