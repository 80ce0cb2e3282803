"""Runs one request on the workers, in as many attempts as preemptions and failures make it take."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import closing

from twinserve.v1.worker_pb2 import AddRequest, DecodeOutput, RunRequest
from twinserve_gateway.admission import Admission
from twinserve_gateway.attempt import TOKENLESS_ENDINGS, Attempt
from twinserve_gateway.decode_stream import failure
from twinserve_gateway.errors import InvalidRequestError, UnavailableError
from twinserve_gateway.routing import Needs
from twinserve_gateway.telemetry.record import RequestRecord
from twinserve_gateway.workers import WorkerPool

# The pause before each retry. There are few, as the request may be what kills its workers.
RETRY_PAUSES_S = (0.0, 0.2, 0.8)


class Relay:
    def __init__(
        self,
        pool: WorkerPool,
        admission: Admission,
        request: AddRequest,
        run: RunRequest,
        record: RequestRecord,
    ) -> None:
        """Each attempt fills in the id of both messages, and adds to `run` the tokens it lacks."""
        self._pool = pool
        self._admission = admission
        self._request = request
        self._run = run
        self.timeline = record.add_choice(request.prompt_length)
        request.traceparent = run.traceparent = self.timeline.traceparent
        final_length = request.prompt_length + request.max_tokens
        self._needs = Needs(request.token_ids, final_length, run.cache_salt)
        self._failures = 0
        # Of the attempt that made the first token. Known once that token has been yielded.
        self.cached_tokens = 0
        # Known at the same time, if `run` asks for them.
        self.prompt_scores: Sequence[DecodeOutput] = ()
        admission.waiting.add(self)

    async def outputs(self) -> AsyncGenerator[list[DecodeOutput], None]:
        """Yields the tokens that have arrived since it last did."""
        request = self._request
        try:
            while True:
                route = await self._pool.route(self._needs)
                self.timeline.routed(route)
                with closing(Attempt(request, self._run, route)) as attempt:
                    ending = DecodeOutput.ENDING_UNSPECIFIED
                    while not ending:
                        outputs = await attempt.next_outputs()
                        last = outputs[-1]
                        ending = last.ending
                        if ending in TOKENLESS_ENDINGS:
                            outputs.pop()
                        if outputs:
                            if len(request.token_ids) == request.prompt_length:
                                await self._begin(attempt, route.decode.description.fingerprint)
                            if self._run.HasField("scoring"):
                                last = failure("the prefill worker sent no prompt logprobs")
                                ending = last.ending
                                break
                            request.token_ids.extend(output.token_id for output in outputs)
                            yield outputs
                if ending == DecodeOutput.ENDING_INVALID:
                    raise InvalidRequestError("response_format", last.error)
                if ending == DecodeOutput.ENDING_FAILED:
                    self.timeline.fail_over(route, attempt.suspects, last.error)
                    await self._spend_a_retry(attempt, last.error)
                elif ending != DecodeOutput.ENDING_PREEMPTED:
                    return
        finally:
            self._admission.waiting.discard(self)
            self._admission.streaming.discard(self)

    async def _begin(self, attempt: Attempt, fingerprint: str) -> None:
        """The first token is here."""
        self._needs.fingerprint = fingerprint
        self._admission.waiting.discard(self)
        self._admission.streaming.add(self)
        report = await attempt.prefill_report()
        self.timeline.begin(report)
        self.cached_tokens, self.prompt_scores = report.cached_tokens, report.prompt_scores
        if self.prompt_scores:
            self._run.ClearField("scoring")

    async def _spend_a_retry(self, attempt: Attempt, error: str) -> None:
        if any(worker.is_draining for worker in attempt.suspects):
            return  # It left as announced.
        if self._failures == len(RETRY_PAUSES_S):
            raise UnavailableError(f"gave up after {self._failures + 1} attempts: {error}")
        self._needs.shunned |= attempt.suspects
        await asyncio.sleep(RETRY_PAUSES_S[self._failures])
        self._failures += 1
