"""The REST routes."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from twinserve_common.telemetry.metrics import CONTENT_TYPE
from twinserve_gateway.core import Core
from twinserve_gateway.errors import SHUTTING_DOWN, GatewayError, UnavailableError
from twinserve_gateway.fields import Fields
from twinserve_gateway.request import DetokenizeRequest, TokenizeChat, TokenizeText
from twinserve_gateway.rest.admin import add_admin_routes
from twinserve_gateway.rest.bodies import (
    ChatBody,
    CompletionBody,
    parse_tokenize,
    read_body,
    read_json,
)
from twinserve_gateway.rest.guard import Guard
from twinserve_gateway.rest.openapi import document
from twinserve_gateway.rest.replies import ChatReply, CompletionReply, Reply
from twinserve_gateway.rest.responses import (
    GenerationResponse,
    error_response,
    json_response,
    while_connected,
)
from twinserve_gateway.rest.status import PAGE_PATHS, add_status_routes
from twinserve_gateway.rest.token_names import TokenNames
from twinserve_gateway.worker_link import state_name

PROBES = frozenset({"/health", "/health/live"})
ADMIN_PATHS = frozenset(f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump"))
_BODIES: Mapping[str, tuple[type[Fields], ...]] = {
    "/v1/chat/completions": (ChatBody,),
    "/v1/completions": (CompletionBody,),
    "/tokenize": (TokenizeText, TokenizeChat),
    "/detokenize": (DetokenizeRequest,),
}
_Parsed = TypeVar("_Parsed")


def build_app(core: Core) -> FastAPI:
    app = FastAPI(
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        exception_handlers={
            GatewayError: _refuse,
            HTTPException: _refuse_route,
            # Nobody is left to read this reply, but without it uvicorn would log a traceback.
            ClientDisconnect: _refuse,
            Exception: _refuse,
        },
    )
    app.add_middleware(Guard, core.access, PROBES | PAGE_PATHS, ADMIN_PATHS)
    token_names = TokenNames(core.tokenizer)
    model = {
        "id": core.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "twinserve",
    }

    async def read(request: Request, parse: Callable[[Any], _Parsed]) -> tuple[_Parsed, int]:
        """The body and its size."""
        raw = await read_body(request)
        return await core.compute(lambda: parse(read_json(raw)), len(raw)), len(raw)

    async def generate(
        request: Request, parse: Callable[[Any], CompletionBody | ChatBody], reply_type: type[Reply]
    ) -> Response:
        body, size = await read(request, parse)
        record = request.scope["record"]
        accepting = core.accept(body, request.scope["tenant"], size, record)
        generation = await while_connected(request.receive, accepting)
        reply = reply_type(core.model_name, token_names, body, generation, record)
        return GenerationResponse(generation, reply, stream=body.stream)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        """Answers a conversation, through the model's chat template."""
        return await generate(request, ChatBody.parse, ChatReply)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        """Continues a prompt, or each of a batch."""
        return await generate(request, CompletionBody.parse, CompletionReply)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        """The `tokens` that the model would read for a prompt or a conversation."""
        tokens = await core.tokenize(*await read(request, parse_tokenize))
        return json_response(
            {"count": len(tokens), "max_model_len": core.context_length, "tokens": tokens}
        )

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        """The text of the tokens, special ones too, as `prompt`."""
        text = await core.detokenize(*await read(request, DetokenizeRequest.parse))
        return json_response({"prompt": text})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """The chat template, and named tokens such as `eos_token`."""
        if core.tokenizer is None:
            raise HTTPException(404, "this model has no tokenizer")
        template = core.tokenizer.chat_template
        source = template.source if template else None
        return json_response({**core.tokenizer.named_tokens, "chat_template": source})

    @app.get("/v1/models")
    async def list_models() -> Response:
        card = model | {"max_model_len": core.context_length}
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        core.check_model(name)
        return json_response(model)

    @app.get("/v1/workers")
    async def list_workers() -> Response:
        entries = [
            {
                "id": f"{tier.role}-{worker.id}",
                "address": worker.address,
                "pid": description.pid,
                "state": state_name(description),
                "fingerprint": description.fingerprint,
                **{field.name: getattr(tier, field.name) for field in tier.DESCRIPTOR.fields},
            }
            for worker, description in (await core.pool.describe()).items()
            for tier in description.tiers
        ]
        return json_response({"object": "list", "data": entries, "queued": core.admission.queued})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(await core.monitor.scrape(), media_type=CONTENT_TYPE)

    @app.get("/health")
    async def health() -> Response:
        if not core.is_ready:
            draining = core.admission.is_draining
            raise UnavailableError(SHUTTING_DOWN if draining else core.pool.shortage())
        return json_response({"status": "ok"})

    @app.get("/health/live")
    async def liveness() -> Response:
        return json_response({"status": "ok"})

    add_admin_routes(app, core.pool)
    add_status_routes(app, core)
    app.openapi = cache(lambda: document(app, _BODIES))  # type: ignore[method-assign]
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, GatewayError) and (record := request.scope["record"]):
        record.fail(error)
    return error_response(error)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    detail = f"{request.method} {request.url.path}: {error.detail}"
    response = error_response(HTTPException(error.status_code, detail))
    response.headers.update(error.headers or {})
    return response
