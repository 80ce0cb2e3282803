"""The Decode gRPC service. It only moves messages to and from the engine thread."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

import grpc

from twinserve.v1 import worker_pb2, worker_pb2_grpc
from twinserve_common.mailbox import Mailbox
from twinserve_common.tasks import first_of
from twinserve_decode.grammars import GrammarCompiler
from twinserve_decode.request import DecodeRequest, Ending, Output, TokenChoice
from twinserve_decode.scheduler import DecodeScheduler
from twinserve_decode.shaping import Shaper, Shaping
from twinserve_decode.spans import DecodeSpans
from twinserve_engine.loading import LoadedModel
from twinserve_engine.loop import EngineLoop
from twinserve_engine.messages import check_length, check_token_ids, write_token
from twinserve_engine.telemetry import WorkerTelemetry
from twinserve_kernels.parameters import MAX_TOP_LOGPROBS

UNREAD_SECONDS = 10.0
_ENDINGS = {
    None: worker_pb2.DecodeOutput.ENDING_UNSPECIFIED,
    Ending.STOP: worker_pb2.DecodeOutput.ENDING_STOP,
    Ending.LENGTH: worker_pb2.DecodeOutput.ENDING_LENGTH,
    Ending.PREEMPTED: worker_pb2.DecodeOutput.ENDING_PREEMPTED,
    Ending.FAILED: worker_pb2.DecodeOutput.ENDING_FAILED,
    Ending.INVALID: worker_pb2.DecodeOutput.ENDING_INVALID,
}


class DecodeServicer(worker_pb2_grpc.DecodeServicer):
    def __init__(
        self,
        loaded: LoadedModel,
        engine: EngineLoop,
        scheduler: DecodeScheduler,
        grammars: GrammarCompiler,
        telemetry: WorkerTelemetry,
    ) -> None:
        self._telemetry = telemetry
        self._grammars = grammars
        self._loaded = loaded
        self._engine = engine
        self._scheduler = scheduler

    async def Generate(
        self, commands: AsyncIterator[worker_pb2.DecodeCommand], context: grpc.aio.ServicerContext
    ) -> None:
        steps: Mailbox[list[Output]] = Mailbox()
        spans = DecodeSpans(self._telemetry)
        try:
            await first_of(
                self._read_commands(commands, steps, spans), _write_steps(steps, spans, context)
            )
        finally:
            spans.close()
            self._engine.post(self._scheduler.cancel_all, steps.put)

    async def _read_commands(
        self,
        commands: AsyncIterator[worker_pb2.DecodeCommand],
        steps: Mailbox[list[Output]],
        spans: DecodeSpans,
    ) -> None:
        async for command in commands:
            for request_id in command.cancels:
                self._engine.post(self._scheduler.cancel, request_id)
                spans.end(request_id)
            for add in command.adds:
                spans.begin(add)
                try:
                    self._engine.post(self._scheduler.add, self._parse(add, steps.put))
                except ValueError as error:
                    steps.put([Output(add.request_id, ending=Ending.FAILED, error=str(error))])

    def _parse(
        self, add: worker_pb2.AddRequest, deliver: Callable[[list[Output]], object]
    ) -> DecodeRequest:
        choice, vocab_size = add.choice, self._loaded.model.config.vocab_size
        if not (
            0 <= choice.temperature < math.inf and 0 < choice.top_p <= 1 and 0 <= choice.min_p <= 1
        ):
            raise ValueError("temperature, top_p or min_p is out of range")
        top_logprobs = min(choice.top_logprobs, MAX_TOP_LOGPROBS, vocab_size)
        request = DecodeRequest(
            request_id=add.request_id,
            token_ids=list(add.token_ids),
            prompt_length=add.prompt_length,
            max_tokens=add.max_tokens,
            stop_token_ids=frozenset(add.stop_token_ids),
            choice=TokenChoice(
                temperature=choice.temperature,
                top_p=choice.top_p,
                top_k=min(choice.top_k, vocab_size),
                seed=choice.seed,
                min_p=choice.min_p,
                top_logprobs=None if choice.ignores_logprobs else top_logprobs,
            ),
            prefill_address=add.prefill_address,
            deliver=deliver,
        )
        check_token_ids(self._loaded, request.token_ids)
        check_length(self._loaded, len(request.token_ids))
        if len(request.token_ids) >= request.final_length:
            raise ValueError("max_tokens leaves nothing to generate")
        check_length(self._loaded, request.final_length)
        if not choice.HasField("shaping"):
            return request
        return replace(request, shaper=self._shaper(choice.shaping, request))

    def _shaper(self, asked: worker_pb2.Shaping, request: DecodeRequest) -> Shaper:
        check_token_ids(self._loaded, [*asked.logit_bias, *request.stop_token_ids])
        prompt = request.token_ids[: request.prompt_length]
        generated = request.token_ids[request.prompt_length :]
        grammar = None
        if asked.grammar:
            grammar = self._grammars.compile(asked.grammar, generated)
            grammar.add_done_callback(lambda _: self._engine.post(lambda: None))  # Wakes it.
        shaping = Shaping(
            asked.presence_penalty,
            asked.frequency_penalty,
            asked.repetition_penalty,
            dict(asked.logit_bias),
            asked.min_tokens,
        )
        return Shaper(shaping, prompt, generated, request.stop_token_ids, grammar)


async def _write_steps(
    steps: Mailbox[list[Output]], spans: DecodeSpans, context: grpc.aio.ServicerContext
) -> None:
    """Returns if the gateway stops reading, as its outputs would otherwise pile up here."""
    while True:
        message = worker_pb2.DecodeStep()
        spans.follow(outputs := await steps.get())
        for output in outputs:
            entry = message.outputs.add(
                request_id=output.request_id,
                position=output.position,
                ending=_ENDINGS[output.ending],
                error=output.error,
            )
            if output.token is not None:
                write_token(entry, output.token)
        try:
            async with asyncio.timeout(UNREAD_SECONDS):
                await context.write(message)
        except TimeoutError:
            return
