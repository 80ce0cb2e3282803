import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.gateway.stack import eventually
from twinserve.v1 import inference_pb2 as pb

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


def test_reflection(stack):
    assert SERVICE in ProtoReflectionDescriptorDatabase(stack.channel).get_services()


def test_health_follows_the_workers(split):
    health = health_pb2_grpc.HealthStub(split.channel)
    request = health_pb2.HealthCheckRequest(service=SERVICE)
    eventually(lambda: health.Check(request).status == health_pb2.HealthCheckResponse.SERVING)
    split.run(split.worker.stop())
    eventually(lambda: health.Check(request).status == health_pb2.HealthCheckResponse.NOT_SERVING)
