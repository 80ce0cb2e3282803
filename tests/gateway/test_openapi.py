"""The OpenAPI document, and requests that schemathesis makes from it."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode

from tests.gateway.scripted_worker import ScriptedWorker
from tests.gateway.stack import Stack


def test_the_docs_page_shows_every_body(stack):
    assert "/openapi.json" in stack.http.get("/docs").text
    document = stack.http.get("/openapi.json").json()
    schemathesis.openapi.from_dict(document).validate()
    fields = document["components"]["schemas"]["CompletionBody"]["properties"]
    assert {"prompt", "echo", "logprobs", "structured_outputs"} <= fields.keys()


def test_a_browser_can_give_the_key_as_a_password_for_the_docs_only(bare_model):
    with Stack(bare_model, ScriptedWorker(), api_key=["a:key"]) as stack:
        for path in "/docs", "/openapi.json":
            assert stack.http.get(path).headers["www-authenticate"].startswith("Basic ")
            assert stack.http.get(path, auth=("me", "a:key")).status_code == 200
            assert stack.http.get(path, auth=("me", "wrong")).status_code == 401
            for header, status in ("Bearer a:key", 200), ("Basic x", 401), ("Basic /w==", 401):
                assert stack.http.get(path, headers={"Authorization": header}).status_code == status
        assert stack.http.get("/v1/models", auth=("me", "a:key")).status_code == 401


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize(
    "path", ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]
)
def test_no_request_is_a_server_error(stack, path, mode):
    schema = schemathesis.openapi.from_dict(stack.http.get("/openapi.json").json())

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=15,
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[path]["POST"].as_strategy(generation_mode=mode))
    def check(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # A wrong one would hide every later check.
        case.call_and_validate(
            base_url=str(stack.http.base_url), checks=[schemathesis.checks.not_a_server_error]
        )

    check()
