"""The public gRPC front: inference.proto on top of the core."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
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
from twinserve_gateway.grpc_messages import (
    chat_response,
    generate_response,
    read_chat,
    read_detokenize,
    read_generate,
    read_tokenize,
)
from twinserve_gateway.reader import Delta
from twinserve_gateway.request import ChatRequest, CompletionRequest
from twinserve_gateway.telemetry.record import REQUEST_ID_HEADER, choose_request_id

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_HEALTH_PERIOD_S = 0.1
# A status travels in a header, which clients limit to 8 KiB after escaping.
_MAX_STATUS_CHARACTERS = 500
_Call = TypeVar("_Call", bound=Message)
_Parsed = TypeVar("_Parsed")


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
        await self._serve(call, read_generate, generate_response, context)

    async def Chat(self, call: pb.ChatRequest, context: grpc.aio.ServicerContext) -> None:
        await self._serve(call, read_chat, chat_response, context)

    async def Tokenize(
        self, call: pb.TokenizeRequest, context: grpc.aio.ServicerContext
    ) -> pb.TokenizeResponse:
        async with _reporting_errors(context):
            token_ids = await self._core.tokenize(*await self._read(call, read_tokenize))
            return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(
        self, call: pb.DetokenizeRequest, context: grpc.aio.ServicerContext
    ) -> pb.DetokenizeResponse:
        async with _reporting_errors(context):
            text = await self._core.detokenize(*await self._read(call, read_detokenize))
            return pb.DetokenizeResponse(text=text)

    async def GetModel(
        self, call: pb.GetModelRequest, context: grpc.aio.ServicerContext
    ) -> pb.GetModelResponse:
        core = self._core
        return pb.GetModelResponse(name=core.model_name, context_length=core.context_length)

    async def _read(self, call: _Call, read: Callable[[_Call], _Parsed]) -> tuple[_Parsed, int]:
        """The request and its size."""
        size = call.ByteSize()
        return await self._core.compute(lambda: read(call), size), size

    async def _serve(
        self,
        call: _Call,
        read: Callable[[_Call], CompletionRequest | ChatRequest],
        respond: Callable[[Delta, bool], pb.GenerateResponse | pb.ChatResponse],
        context: grpc.aio.ServicerContext,
    ) -> None:
        metadata = dict(context.invocation_metadata() or ())
        request_id = choose_request_id(metadata.get(REQUEST_ID_HEADER))
        # Not among the headers: once it has those, a client no longer retries the call.
        context.set_trailing_metadata([(REQUEST_ID_HEADER, request_id)])
        route = f"gRPC {call.DESCRIPTOR.name.removesuffix('Request')}"
        async with _reporting_errors(context):
            with self._core.monitor.observe(
                route, request_id, metadata.get("traceparent", "")
            ) as record:
                tenant = self._core.access.tenant(metadata.get("authorization"))
                request, size = await self._read(call, read)
                generation = await self._core.accept(request, tenant, size, record)
                unfinished = len(generation)
                async with aclosing(generation.deltas()) as deltas:
                    async for delta in deltas:
                        response = respond(delta, request.top_logprobs is not None)
                        unfinished -= delta.finish_reason is not None
                        if not unfinished:
                            response.usage.CopyFrom(pb.Usage(**asdict(generation.usage())))
                        await context.write(response)


@asynccontextmanager
async def _reporting_errors(context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except GatewayError as error:
        await _abort(context, error)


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
    await context.abort(
        code, str(error)[:_MAX_STATUS_CHARACTERS], (*context.trailing_metadata(), *trailers)
    )
