import os
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.gateway.scripted_worker import CONTEXT_LENGTH
from tests.gateway.stack import MODEL, eventually
from tests.support.programs import require
from twinserve.v1 import inference_pb2 as pb

ROOT = Path(__file__).parents[2]
SERVICE = "twinserve.v1.InferenceService"


def test_generate(stack, say):
    tokens = say("one two three")
    request = pb.GenerateRequest(prompt_token_ids=[5, 6], options={"top_logprobs": 2})
    replies = list(stack.grpc.Generate(request))
    assert "".join(reply.text for reply in replies) == "one two three"
    assert [token for reply in replies for token in reply.token_ids] == tokens
    assert [each.top_logprobs for r in replies for each in r.logprobs] == [[-0.5, -1.5]] * 4
    assert replies[-1].finish_reason == pb.FINISH_REASON_STOP
    assert replies[-1].usage == pb.Usage(prompt_tokens=2, completion_tokens=4)


def test_chat_asks_the_workers_what_rest_asks(stack, say):
    say("one two three")
    messages = [{"role": "user", "content": "Count"}]
    options = {"temperature": 0, "seed": 0, "top_k": 3, "max_tokens": 9, "stop": ["thr"]}
    options |= {"min_p": 0.5, "presence_penalty": 1, "repetition_penalty": 2, "logit_bias": {7: 1}}
    options |= {"stop_token_ids": [9], "structured_outputs": {"json": '{"type": "array"}'}}
    replies = list(stack.grpc.Chat(pb.ChatRequest(messages=messages, options=options)))
    assert "".join(reply.text for reply in replies) == "one two "
    stack.http.post("/v1/chat/completions", json={"messages": messages, **options})
    by_grpc, by_rest = stack.worker.adds
    by_rest.request_id = by_grpc.request_id
    assert by_grpc == by_rest


@pytest.mark.parametrize(
    ("fields", "code", "field"),
    [
        ({"prompt": ""}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt_token_ids": [1]}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt": "", "prompt_token_ids": [2**31]}, "INVALID_ARGUMENT", "prompt"),
        ({"options": {"temperature": float("nan")}}, "INVALID_ARGUMENT", "temperature"),
        ({"options": {"max_tokens": 0}}, "INVALID_ARGUMENT", "max_tokens"),
        ({"options": {"top_logprobs": 21}}, "INVALID_ARGUMENT", "top_logprobs"),
        ({"options": {"n": 0}}, "INVALID_ARGUMENT", "n"),
        ({"options": {"structured_outputs": {}}}, "INVALID_ARGUMENT", "structured_outputs"),
        ({"batch": [{"text": "a"}]}, "INVALID_ARGUMENT", "batch"),
        ({"model": "🙂" * 10_000}, "NOT_FOUND", "model"),
    ],
)
def test_a_bad_request_names_its_field(stack, fields, code, field):
    with pytest.raises(grpc.RpcError) as caught:
        next(stack.grpc.Generate(pb.GenerateRequest(**{"prompt": "a", **fields})))
    assert caught.value.code().name == code
    assert caught.value.details().startswith(f"{field}: ")


@pytest.mark.parametrize("stall_at", [0, 2])
def test_cancelling_frees_both_tiers(stack, stall_at):
    stack.worker.stall_at, stack.worker.hold_runs = stall_at, True
    call = stack.grpc.Generate(pb.GenerateRequest(prompt="one two"))
    eventually(lambda: stack.worker.open_runs and stack.worker.decoding)
    call.cancel()
    stack.wait_until_idle()


def test_a_deadline_frees_both_tiers(stack):
    stack.worker.stall_at, stack.worker.hold_runs = 0, True
    call = stack.grpc.Generate(pb.GenerateRequest(prompt="one two"), timeout=0.2)
    assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    stack.wait_until_idle()


def test_a_failure_is_unavailable(stack):
    stack.worker.fail_at = 4
    with pytest.raises(grpc.RpcError, match="scripted failure") as caught:
        list(stack.grpc.Generate(pb.GenerateRequest(prompt="a")))
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_batch_with_echo(stack):
    batch = [{"text": "one two"}, {"token_ids": [5, 6, 7]}]
    options = {"n": 2, "max_tokens": 4, "top_logprobs": 0}
    replies = list(stack.grpc.Generate(pb.GenerateRequest(batch=batch, echo=True, options=options)))
    echo, *rest = [reply for reply in replies if reply.index == 3]
    assert echo.is_prompt and echo.token_ids == [5, 6, 7]
    assert [each.HasField("logprob") for each in echo.logprobs] == [False, True, True]
    assert [token for reply in rest for token in reply.token_ids] == [100] * 4
    assert sum(reply.HasField("usage") for reply in replies) == 1
    assert replies[-1].usage == pb.Usage(prompt_tokens=5, completion_tokens=16)


def test_tokenize_detokenize_and_get_model(stack):
    token_ids = stack.grpc.Tokenize(pb.TokenizeRequest(prompt="one 🙂")).token_ids
    assert stack.grpc.Detokenize(pb.DetokenizeRequest(token_ids=token_ids)).text == "one 🙂"
    messages = [{"role": "user", "content": "Hello"}]
    by_rest = stack.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert stack.grpc.Tokenize(pb.TokenizeRequest(messages=messages)).token_ids == by_rest
    refused = stack.grpc.Detokenize.future(pb.DetokenizeRequest(token_ids=[2**31]))
    assert refused.code() == grpc.StatusCode.INVALID_ARGUMENT
    model = stack.grpc.GetModel(pb.GetModelRequest())
    assert (model.name, model.context_length) == (MODEL, CONTEXT_LENGTH)


def run(*command, cwd=ROOT):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_python_example_works_without_torch(stack, say):
    say("yes")
    program = (
        "import runpy, sys; sys.modules['torch'] = None; "
        "runpy.run_path('examples/grpc_client.py', run_name='__main__')"
    )
    output = run(sys.executable, "-c", program, f"127.0.0.1:{stack.gateway.grpc_port}")
    assert output.count("yes") == 2 and "Scored 4 tokens" in output


def test_the_grpcurl_example_works(stack, say, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(require("grpcurl")), prepend=os.pathsep)
    say("yes")
    output = run("sh", "examples/grpcurl.sh", f"127.0.0.1:{stack.gateway.grpc_port}")
    assert SERVICE in output and "SERVING" in output
    assert output.count('"text": "yes"') == 2


def test_the_public_proto_passes_buf_lint():
    assert run(require("buf"), "lint", cwd=ROOT / "proto") == ""


def test_reflection(stack):
    assert SERVICE in ProtoReflectionDescriptorDatabase(stack.channel).get_services()


def test_health_follows_the_workers(split):
    health = health_pb2_grpc.HealthStub(split.channel)
    request = health_pb2.HealthCheckRequest(service=SERVICE)
    eventually(lambda: health.Check(request).status == health_pb2.HealthCheckResponse.SERVING)
    split.run(split.worker.stop())
    eventually(lambda: health.Check(request).status == health_pb2.HealthCheckResponse.NOT_SERVING)
