"""The Prefill gRPC service. It only moves messages to and from the engine thread."""

import asyncio
import time

import grpc

from twinserve.v1 import worker_pb2, worker_pb2_grpc
from twinserve_common.mailbox import Mailbox
from twinserve_common.prefixes import prefix_digests
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import EngineLoop
from twinserve_engine.messages import check_length, check_token_ids, write_token
from twinserve_engine.telemetry import WorkerTelemetry
from twinserve_engine.transport.grpc_sender import serve_fetch
from twinserve_engine.transport.nixl import NixlLender
from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.parameters import MAX_TOP_LOGPROBS
from twinserve_prefill.scheduler import PrefillScheduler, Prompt, Scoring


class PrefillServicer(worker_pb2_grpc.PrefillServicer):
    def __init__(
        self,
        loaded: LoadedModel,
        engine: EngineLoop,
        scheduler: PrefillScheduler,
        telemetry: WorkerTelemetry,
        caches_prefixes: bool,
        one_sided: bool = False,
    ) -> None:
        # Snapshots are stored in KV pages, so a model with no attention layer has room for none.
        self._caches_prefixes = caches_prefixes and loaded.pool.layout.kv_layers > 0
        self._loaded = loaded
        self._engine = engine
        self._scheduler = scheduler
        self._telemetry = telemetry
        # A fetch outlasts its request's place in the scheduler.
        self.open_fetches = 0
        self._lender = NixlLender(loaded.pool.layout) if one_sided else None

    async def Run(
        self, request: worker_pb2.RunRequest, context: grpc.aio.ServicerContext
    ) -> worker_pb2.RunResponse:
        arrived_at, token_ids = time.monotonic(), list(request.token_ids)
        try:
            check_length(self._loaded, len(token_ids))
            check_token_ids(self._loaded, [*token_ids, request.scoring.next_token_id])
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        outcome: Mailbox[str | None] = Mailbox()
        prompt = Prompt(token_ids, outcome.put, resume_offsets=list(request.resume_offsets))
        if request.HasField("scoring"):
            vocab_size = self._loaded.model.config.vocab_size
            top_logprobs = min(request.scoring.top_logprobs, MAX_TOP_LOGPROBS, vocab_size)
            prompt.scoring = Scoring(request.scoring.next_token_id, top_logprobs)
        if self._caches_prefixes:
            prompt.digests = prefix_digests(token_ids[:-1], request.cache_salt, PAGE_SIZE)
        self._engine.post(self._scheduler.submit, request.request_id, prompt)
        span = self._telemetry.continue_trace("prefill", request.traceparent)
        failure = None
        try:
            failure = await outcome.get()
        except asyncio.CancelledError:
            self._engine.post(self._scheduler.abort, request.request_id, "the Run was cancelled")
            raise
        finally:
            if span is not None:
                if prompt.started_at:
                    span.note("started", at=prompt.started_at)
                sizes = {
                    "twinserve.tokens": len(token_ids),
                    "twinserve.cached_tokens": prompt.cached_tokens,
                }
                span.end(sizes, failure)
        if failure is not None:
            await context.abort(grpc.StatusCode.ABORTED, failure)
        if self._caches_prefixes and prompt.scoring is None:
            self._telemetry.count_lookup(len(token_ids), prompt.cached_tokens)
        response = worker_pb2.RunResponse(
            cached_tokens=prompt.cached_tokens,
            queue_seconds=prompt.started_at - arrived_at,
            compute_seconds=time.monotonic() - prompt.started_at,
        )
        for position, token in enumerate(prompt.scoring.tokens if prompt.scoring else (), 1):
            write_token(response.prompt_scores.add(position=position), token)
        return response

    async def Fetch(self, requests: object, context: grpc.aio.ServicerContext) -> None:
        self.open_fetches += 1
        try:
            await serve_fetch(
                context, self._scheduler, self._loaded, self._engine, self._lender, self._telemetry
            )
        finally:
            self.open_fetches -= 1
