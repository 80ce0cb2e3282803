"""One split server with every guard on: keys, TLS, mutual TLS, and a cache for each tenant."""

import ssl

import grpc
import httpx
import pytest
import transformers
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.certificates import write_certificates
from tests.support.server import SMOLLM, SPLIT, serve
from tests.support.tiny_models import build
from twinserve.v1 import inference_pb2, inference_pb2_grpc, worker_pb2, worker_pb2_grpc
from twinserve_common.errors import StartupError
from twinserve_common.security import ClusterCredentials
from twinserve_common.settings import ClusterSecurity, GatewaySettings
from twinserve_gateway.access import Access
from twinserve_gateway.errors import ForbiddenError

KEY, OTHER_KEY, ADMIN_KEY, TOKEN = "first-key", "second-key", "admin-key", "cluster-token"
# Opens a reasoning block, and drops it from the turns of the history.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
SUFFIX_TOKENS = 8
SYSTEM = {"role": "system", "content": "You keep a lighthouse, and answer in few words. " * 12}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, certificates):
    folder, (ca, cert, key) = tmp_path_factory.mktemp("hybrid"), certificates
    build("bailing_hybrid", vocab_size=49152).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    flags = {
        "--admin-key": ADMIN_KEY,
        "--cluster-token": TOKEN,
        "--tls-cert": cert,
        "--tls-key": key,
        "--cluster-tls-ca": ca,
        "--cluster-tls-cert": cert,
        "--cluster-tls-key": key,
    }
    keys = {"TWINSERVE_API_KEY": f"{KEY} {OTHER_KEY}"}
    trust = ssl.create_default_context(cafile=ca)
    with serve(folder, *SPLIT, *sum(flags.items(), ()), env=keys, key=KEY, verify=trust) as server:
        yield server
    for secret in KEY, OTHER_KEY, ADMIN_KEY, TOKEN, "lighthouse":
        assert secret not in server.log


def chat(server, messages, key=KEY, **extra):
    return server.client.with_options(api_key=key).chat.completions.create(
        model=server.model, messages=messages, max_tokens=6, seed=1, logprobs=True, extra_body=extra
    )


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_each_turn_of_a_chat_resumes_from_the_last_and_equals_an_uncached_one(server):
    messages, previous = [SYSTEM], 0
    for turn in range(5):
        messages.append({"role": "user", "content": f"What did night {turn} bring? " * (3 + turn)})
        reply, fresh = chat(server, messages), chat(server, messages, cache_salt=f"once {turn}")
        assert cached(reply) >= previous - SUFFIX_TOKENS - 16
        assert cached(fresh) == 0 and reply.choices == fresh.choices
        previous = reply.usage.prompt_tokens
        messages.append({"role": "assistant", "content": "Hmm.</think>Fog, then rain."})


def test_another_chat_resumes_from_the_system_prompt_but_not_under_another_key(server):
    def ask(question, key):
        return cached(
            chat(server, [SYSTEM, {"role": "user", "content": question}], key, cache_salt="a")
        )

    assert ask("Is it windy? " * 9, KEY) == 0
    assert ask("Who is there? " * 9, KEY) >= 128
    assert ask("Who is there? " * 9, OTHER_KEY) == 0


@pytest.mark.parametrize("path", ["/v1/models", "/v1/workers", "/v1/completions", "/nowhere"])
def test_only_probes_answer_without_a_key(server, path):
    for header in "", "Bearer", "Bearer wrong", f"Basic {KEY}", f"Bearer {ADMIN_KEY}":
        response = server.http.get(path, headers={"Authorization": header})
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert server.http.get("/health", headers={"Authorization": ""}).status_code == 200


def test_admin_routes_take_only_their_own_key(server):
    path = "/dump_expert_distribution_record"
    assert server.http.post(path).status_code == 401
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    assert server.http.post(path, headers=admin).status_code not in (401, 403)


def test_plain_http_is_not_served(server):
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http") + "/health")


def status_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def bearing(secret):
    return {"metadata": [("authorization", f"Bearer {secret}")], "timeout": 30}


def test_public_grpc_needs_the_key_except_for_health(server, certificates):
    tls = grpc.ssl_channel_credentials(certificates[0].read_bytes())
    with grpc.secure_channel(server.grpc_address, tls) as channel:
        generate = inference_pb2_grpc.InferenceServiceStub(channel).Generate
        request = inference_pb2.GenerateRequest(prompt="Hello")
        assert list(generate(request, **bearing(KEY)))[-1].usage.prompt_tokens == 1
        for options in {}, bearing(TOKEN):
            refused = generate(request, **options)
            assert refused.code() == grpc.StatusCode.UNAUTHENTICATED
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )


def test_a_worker_needs_both_the_certificate_and_the_token(server, certificates, tmp_path):
    address = server.workers()[0]["address"]
    ca, cert, key = (path.read_bytes() for path in certificates)
    _, other_cert, other_key = (path.read_bytes() for path in write_certificates(tmp_path))

    def describe(identity, secret):
        with grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, *identity)) as channel:
            call = worker_pb2_grpc.WorkerStub(channel).Describe
            return status_of(lambda: call(worker_pb2.DescribeRequest(), **bearing(secret)))

    assert describe((key, cert), TOKEN) == grpc.StatusCode.OK
    assert describe((key, cert), KEY) == grpc.StatusCode.UNAUTHENTICATED
    assert describe((), TOKEN) == grpc.StatusCode.UNAVAILABLE
    assert describe((other_key, other_cert), TOKEN) == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "set --api-key"),
        ({"host": ""}, "set --api-key"),
        ({"api_key": [""]}, "visible ASCII"),
        ({"api_key": ["key\n"]}, "line break"),
        ({"api_key": ["same"], "admin_key": "same"}, "must differ"),
    ],
)
def test_unsafe_settings_are_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        Access(GatewaySettings("model", **settings))


def test_admin_routes_without_a_key_are_for_a_private_server_only():
    Access(GatewaySettings("model")).require_admin(None)
    for settings in {"api_key": [KEY]}, {"host": "0.0.0.0", "allow_unauthenticated": True}:
        with pytest.raises(ForbiddenError):
            Access(GatewaySettings("model", **settings)).require_admin(f"Bearer {KEY}")


def test_incomplete_or_wrong_certificates_are_refused(certificates):
    ca, cert, key = map(str, certificates)
    for files, message in [((cert, key, None), "go together"), ((ca, key, ca), "cannot load")]:
        with pytest.raises(StartupError, match=message):
            ClusterCredentials(ClusterSecurity(None, *files))
