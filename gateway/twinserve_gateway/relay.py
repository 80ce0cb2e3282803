"""Runs one request on the workers, in as many attempts as preemptions and failures make it take."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import closing

from twinserve.v1.worker_pb2 import DecodeOutput
from twinserve_gateway.admission import Admission
from twinserve_gateway.attempt import TOKENLESS_ENDINGS, Attempt
from twinserve_gateway.decode_stream import failure
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.planner import ChoicePlan
from twinserve_gateway.retries import Retries
from twinserve_gateway.routing import Needs
from twinserve_gateway.telemetry.record import RequestRecord
from twinserve_gateway.workers import WorkerPool


class Relay:
    def __init__(
        self,
        pool: WorkerPool,
        admission: Admission,
        plan: ChoicePlan,
        retries: Retries,
        record: RequestRecord,
    ) -> None:
        """Each attempt fills in the id of the plan's messages, and adds the tokens they lack."""
        self._pool = pool
        self._admission = admission
        self._retries = retries
        self._request = request = plan.add
        self._run = run = plan.run
        self._grammar_field = plan.grammar_field
        self.timeline = record.add_choice(request.prompt_length)
        request.traceparent = run.traceparent = self.timeline.traceparent
        final_length = request.prompt_length + request.max_tokens
        self._needs = Needs(
            request.token_ids, final_length, run.cache_salt, shunned=retries.shunned
        )
        # Of the attempt that made the first token. Known once that token has been yielded.
        self.cached_tokens = 0
        # Known at the same time, if `run` asks for them.
        self.prompt_scores: Sequence[DecodeOutput] = ()
        self._lane = admission.join(self, request.prompt_length)

    async def outputs(self) -> AsyncGenerator[list[DecodeOutput], None]:
        """Yields the tokens that have arrived since it last did."""
        request, retries, needs = self._request, self._retries, self._needs
        try:
            await self._lane.wait_for_turn(self)
            while True:
                route = await self._pool.route(needs)
                if needs.refuge is not None:
                    needs.refuge |= {route.prefill, route.decode}
                spent_before = retries.spent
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
                    raise InvalidRequestError(self._grammar_field, last.error)
                if ending == DecodeOutput.ENDING_FAILED:
                    self.timeline.fail_over(route, attempt.suspects, last.error)
                    # A draining worker left as announced.
                    if not any(worker.is_draining for worker in attempt.suspects):
                        needs.refuge = retries.refuge
                        await retries.spend(spent_before, attempt.suspects, last.error)
                elif ending == DecodeOutput.ENDING_PREEMPTED:
                    needs.refuge = None
                else:
                    return
        except (asyncio.CancelledError, GeneratorExit):
            if self.timeline.finish_reason is None:
                self._lane.note_abandoned(self, request=retries)
            raise
        finally:
            if self.timeline.finish_reason is not None:
                self._lane.note_finished()
            self._lane.leave(self)
            self._admission.leave(self)

    async def _begin(self, attempt: Attempt, fingerprint: str) -> None:
        """The first token is here."""
        self._needs.fingerprint = fingerprint
        self._lane.leave(self)
        self._admission.begin_streaming(self)
        report = await attempt.prefill_report()
        self.timeline.begin(report)
        self.cached_tokens, self.prompt_scores = report.cached_tokens, report.prompt_scores
        if self.prompt_scores:
            self._run.ClearField("scoring")
