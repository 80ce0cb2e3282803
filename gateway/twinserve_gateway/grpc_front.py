"""The public gRPC front: inference.proto on top of the core."""

import asyncio
from contextlib import aclosing
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from twinserve.v1 import inference_pb2 as pb
from twinserve.v1 import inference_pb2_grpc
from twinserve_common.rpc import add_health_and_reflection
from twinserve_gateway.core import Core
from twinserve_gateway.errors import (
    RETRY_AFTER_S,
    GatewayError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)
from twinserve_gateway.generation import Delta, Generation
from twinserve_gateway.request import ChatRequest, CompletionRequest

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_HEALTH_PERIOD_S = 0.1
# A status travels in a header, which clients limit to 8 KiB after escaping.
_MAX_STATUS_CHARACTERS = 500


class GrpcFront:
    def __init__(self, server: grpc.aio.Server, core: Core) -> None:
        self._server = server
        self._core = core
        self._health_task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(
            _InferenceService(self._core), self._server
        )
        health = await add_health_and_reflection(self._server, [_SERVICE_NAME])
        await self._server.start()
        self._health_task = asyncio.create_task(self._report_health(health))

    async def stop(self, grace_s: float) -> None:
        if self._health_task is None:
            # gRPC gives up a port only if the server has run.
            await self._server.start()
        else:
            self._health_task.cancel()
        await self._server.stop(grace_s)

    async def _report_health(self, health: Any) -> None:
        while True:
            can_serve = self._core.is_ready
            status = HealthCheckResponse.SERVING if can_serve else HealthCheckResponse.NOT_SERVING
            for name in ("", _SERVICE_NAME):
                await health.set(name, status)
            await asyncio.sleep(_HEALTH_PERIOD_S)


class _InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    """gRPC cancels a handler's task when its client cancels or runs out of time."""

    def __init__(self, core: Core) -> None:
        self._core = core

    async def Generate(self, call: pb.GenerateRequest, context: grpc.aio.ServicerContext) -> None:
        if call.prompt and call.prompt_token_ids:
            await _abort(context, InvalidRequestError("prompt", "set this or prompt_token_ids"))
        fields = _shared_fields(call) | {"prompt": call.prompt or list(call.prompt_token_ids)}
        await self._serve(CompletionRequest, fields, pb.GenerateResponse, context)

    async def Chat(self, call: pb.ChatRequest, context: grpc.aio.ServicerContext) -> None:
        messages = [{"role": each.role, "content": each.content} for each in call.messages]
        fields = _shared_fields(call) | {"messages": messages}
        await self._serve(ChatRequest, fields, pb.ChatResponse, context)

    async def _serve(
        self,
        request_type: type[CompletionRequest | ChatRequest],
        fields: dict[str, Any],
        response_type: type[pb.GenerateResponse | pb.ChatResponse],
        context: grpc.aio.ServicerContext,
    ) -> None:
        try:
            request = request_type.parse(fields)
            with_logprobs = request.top_logprobs is not None
            authorization = dict(context.invocation_metadata() or ()).get("authorization")
            generation = await self._core.accept(request, self._core.access.tenant(authorization))
            async with aclosing(generation.deltas()) as deltas:
                async for delta in deltas:
                    await context.write(
                        response_type(**_response_fields(delta, generation, with_logprobs))
                    )
        except GatewayError as error:
            await _abort(context, error)


def _shared_fields(call: pb.GenerateRequest | pb.ChatRequest) -> dict[str, Any]:
    options = {field.name: value for field, value in call.options.ListFields()}
    return options | {"model": call.model, "stop": list(call.options.stop)}


def _response_fields(delta: Delta, generation: Generation, with_logprobs: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": delta.text,
        "token_ids": [token.token_id for token in delta.tokens],
    }
    if with_logprobs:
        fields["logprobs"] = [
            pb.TokenLogprobs(
                logprob=token.logprob,
                top_token_ids=token.top_token_ids,
                top_logprobs=token.top_logprobs,
            )
            for token in delta.tokens
        ]
    if delta.finish_reason:
        fields["finish_reason"] = f"FINISH_REASON_{delta.finish_reason.upper()}"
        fields["usage"] = pb.Usage(
            prompt_tokens=generation.prompt_tokens,
            completion_tokens=generation.completion_tokens,
            cached_tokens=generation.cached_tokens,
        )
    return fields


async def _abort(context: grpc.aio.ServicerContext, error: GatewayError) -> None:
    match error:
        case UnknownModelError():
            code = grpc.StatusCode.NOT_FOUND
        case InvalidRequestError():
            code = grpc.StatusCode.INVALID_ARGUMENT
        case OverloadedError():
            code = grpc.StatusCode.RESOURCE_EXHAUSTED
        case _:
            code = grpc.StatusCode.UNAVAILABLE
    hint = [("grpc-retry-pushback-ms", str(1000 * RETRY_AFTER_S))]
    trailers = hint if isinstance(error, UnavailableError) else []
    await context.abort(code, str(error)[:_MAX_STATUS_CHARACTERS], tuple(trailers))
