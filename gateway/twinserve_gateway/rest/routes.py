"""The REST routes."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from twinserve_gateway.core import Core
from twinserve_gateway.errors import SHUTTING_DOWN, GatewayError, UnavailableError
from twinserve_gateway.rest.admin import add_admin_routes
from twinserve_gateway.rest.bodies import ChatBody, CompletionBody, read_json
from twinserve_gateway.rest.guard import Guard
from twinserve_gateway.rest.replies import ChatReply, CompletionReply, Reply
from twinserve_gateway.rest.responses import GenerationResponse, error_response, json_response

PROBES = frozenset({"/health", "/health/live"})
ADMIN_PATHS = frozenset(f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump"))


def build_app(core: Core) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        exception_handlers={
            GatewayError: _refuse,
            HTTPException: _refuse_route,
            # Nobody is left to read this reply, but without it uvicorn would log a traceback.
            ClientDisconnect: _refuse,
            Exception: _refuse,
        },
    )
    app.add_middleware(Guard, core.access, PROBES, ADMIN_PATHS)
    model = {
        "id": core.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "twinserve",
    }

    async def generate(
        request: Request, body_type: type[CompletionBody | ChatBody], reply_type: type[Reply]
    ) -> Response:
        body = body_type.parse(await read_json(request))
        generation = await core.accept(body, request.scope["tenant"])
        reply = reply_type(core, body, generation)
        return GenerationResponse(generation, reply, stream=body.stream)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody, ChatReply)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionBody, CompletionReply)

    @app.get("/v1/models")
    async def list_models() -> Response:
        limits = core.pool.last_limits
        card = model | {"max_model_len": limits and limits.context_length}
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
                "state": description.State.Name(description.state).removeprefix("STATE_").lower(),
                "fingerprint": description.fingerprint,
                **{field.name: getattr(tier, field.name) for field in tier.DESCRIPTOR.fields},
            }
            for worker, description in (await core.pool.describe()).items()
            for tier in description.tiers
        ]
        return json_response({"object": "list", "data": entries, "queued": core.admission.queued})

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
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    detail = f"{request.method} {request.url.path}: {error.detail}"
    response = error_response(HTTPException(error.status_code, detail))
    response.headers.update(error.headers or {})
    return response
