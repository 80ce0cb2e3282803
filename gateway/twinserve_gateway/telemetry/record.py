"""One client's request as it happens. It holds counts and times, and never any text.

Times are those of time.monotonic.
"""

import logging
import re
import secrets
from dataclasses import dataclass
from time import monotonic

from twinserve.v1.worker_pb2 import RunResponse
from twinserve_common.telemetry.logs import fields
from twinserve_common.telemetry.tracing import Tracer
from twinserve_gateway.errors import (
    SHUTTING_DOWN,
    InvalidRequestError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
)
from twinserve_gateway.request import ChatRequest, CompletionRequest
from twinserve_gateway.routing import Route
from twinserve_gateway.telemetry.totals import Totals
from twinserve_gateway.worker_link import Worker

REQUEST_ID_HEADER = "x-request-id"
_MAX_ID_LENGTH = 128
_UNSAFE_IN_ID = re.compile(r"[^A-Za-z0-9._:/+=@-]")
_BYTES_PER_TOKEN = 4
_REFUSALS = (
    (InvalidRequestError, "invalid"),
    (UnauthenticatedError, "unauthenticated"),
    (OverloadedError, "overloaded"),
    (UnavailableError, "unavailable"),
)
_log = logging.getLogger(__name__)


def choose_request_id(given: str | None) -> str:
    """The client's own, made safe for a header and a log line, or else a new one."""
    return _UNSAFE_IN_ID.sub("_", given[:_MAX_ID_LENGTH]) if given else secrets.token_hex(12)


@dataclass(frozen=True)
class Timings:
    """Where a request's time went, in seconds. They add up to the whole."""

    queue: float = 0.0
    prefill: float = 0.0
    handoff: float = 0.0
    decode: float = 0.0

    def milliseconds(self) -> dict[str, float]:
        return {f"{phase}_ms": round(1000 * seconds, 1) for phase, seconds in vars(self).items()}


class RequestRecord:
    def __init__(
        self, route: str, request_id: str, traceparent: str, totals: Totals, tracer: Tracer
    ) -> None:
        self.route, self.id, self.totals = route, request_id, totals
        self.arrived_at = monotonic()
        self.span = tracer.start(route, traceparent)
        self.choices: list[Timeline] = []
        # Stands for `choices` until the request has been tokenised, which waits for a worker.
        self.guessed_prompt_tokens: list[int] = []
        self.refusal: str | None = None
        self._cause: str | None = None
        self._tracer = tracer

    def expect(self, request: CompletionRequest | ChatRequest, size: int) -> None:
        lengths = [size // _BYTES_PER_TOKEN]
        if isinstance(request, CompletionRequest):
            lengths = [
                len(prompt) // _BYTES_PER_TOKEN if isinstance(prompt, str) else len(prompt)
                for prompt in request.prompts
            ]
        self.guessed_prompt_tokens = [max(1, length) for length in lengths] * request.n

    def add_choice(self, prompt_tokens: int) -> "Timeline":
        self.guessed_prompt_tokens = []
        self.choices.append(Timeline(self, prompt_tokens))
        return self.choices[-1]

    def fail(self, error: Exception) -> None:
        self.refusal = next((r for kind, r in _REFUSALS if isinstance(error, kind)), "internal")
        if isinstance(error, UnavailableError):  # Other messages may quote the client.
            self._cause = str(error)

    def slowest(self) -> "Timeline | None":
        """The choice that the client waited longest for."""
        begun = [choice for choice in self.choices if choice.has_begun]
        return max(begun, key=lambda choice: choice.last_token_at, default=None)

    def close(self) -> None:
        """Counts how it ended, and writes its log line and its spans."""
        finishes = [choice.finish_reason or "abort" for choice in self.choices] or ["abort"]
        if self.refusal:
            self.totals.refusals[self.refusal] += 1
        else:
            for finish in finishes:
                self.totals.finishes[finish] += 1
        outcome = self.refusal or ("abort" if "abort" in finishes else finishes[0])
        is_our_fault = self.refusal in ("overloaded", "unavailable", "internal")
        summary = {"request_id": self.id, "outcome": outcome, **self._summary()}
        if self.span is not None:
            self._trace_waits(self.span.traceparent)
            attributes = {f"twinserve.{name}": value for name, value in summary.items()}
            self.span.end(attributes, (self._cause or outcome) if is_our_fault else None)
        _log.log(
            logging.WARNING if is_our_fault else logging.INFO,
            f"{self.route}: {self._cause}" if self._cause else self.route,
            extra=fields(**summary, trace_id=self.span and self.span.trace_id),
        )

    def _summary(self) -> dict[str, str | float]:
        summary: dict[str, str | float] = {
            "total_ms": round(1000 * (monotonic() - self.arrived_at), 1)
        }
        if slowest := self.slowest():
            summary |= slowest.timings().milliseconds()
            for count in "prompt_tokens", "cached_tokens", "output_tokens", "failovers":
                summary[count] = sum(getattr(choice, count) for choice in self.choices)
            summary |= slowest.workers
        return summary

    def _trace_waits(self, parent: str) -> None:
        """The workers trace the other two phases."""
        if slowest := self.slowest():
            timings = slowest.timings()
            for name, start, seconds in (
                ("queue", 0.0, timings.queue),
                ("handoff", timings.queue + timings.prefill, timings.handoff),
            ):
                if span := self._tracer.start(name, parent, self.arrived_at + start):
                    span.end(at=self.arrived_at + start + seconds)


class Timeline:
    """One choice of a request, through all of its attempts."""

    def __init__(self, record: RequestRecord, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = self.output_tokens = self.failovers = 0
        self.finish_reason: str | None = None
        # The addresses of those that it was last sent to.
        self.workers: dict[str, str] = {}
        self.has_begun = False
        self.last_token_at = 0.0
        self.traceparent = record.span.traceparent if record.span else ""
        self._record, self._totals = record, record.totals
        self._routed_at = self._first_token_at = record.arrived_at
        self._queue_seconds = self._prefill_seconds = 0.0

    def timings(self) -> Timings:
        queue, prefill = self._queue_seconds, self._prefill_seconds
        handoff = self._first_token_at - self._record.arrived_at - queue - prefill
        return Timings(queue, prefill, max(0, handoff), self.last_token_at - self._first_token_at)

    def routed(self, route: Route) -> None:
        self._routed_at = monotonic()
        self.workers = {
            "prefill_worker": route.prefill.address,
            "decode_worker": route.decode.address,
        }

    def begin(self, report: RunResponse) -> None:
        """The first token is here."""
        if self.has_begun:
            return
        self.has_begun, totals, arrived_at = True, self._totals, self._record.arrived_at
        self._first_token_at = self.last_token_at = now = monotonic()
        self._queue_seconds = self._routed_at - arrived_at + report.queue_seconds
        self._prefill_seconds, self.cached_tokens = report.compute_seconds, report.cached_tokens
        totals.prompt_tokens += self.prompt_tokens
        totals.queue_seconds.observe(self._queue_seconds)
        totals.first_token_seconds.observe(now - arrived_at)
        totals.latest_first_token_seconds.append(now - arrived_at)

    def add_tokens(self, count: int) -> None:
        """Tokens that come together share the wait for them. This runs for every token."""
        now = monotonic()
        if self.output_tokens:
            self._totals.between_tokens_seconds.observe((now - self.last_token_at) / count, count)
        self.last_token_at = now
        self.output_tokens += count
        self._totals.generated_tokens += count

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self._totals.whole_seconds.observe(self.last_token_at - self._record.arrived_at)

    def fail_over(self, route: Route, suspects: set[Worker], error: str) -> None:
        if error == SHUTTING_DOWN:  # It is the gateway that leaves.
            return
        if any(worker.is_draining for worker in suspects):
            reason = "drain"
        elif len(suspects) > 1:
            reason = "handoff"
        else:
            reason = "decode" if route.decode in suspects else "prefill"
        self.failovers += 1
        self._totals.failovers[reason] += 1
        extra = fields(request_id=self._record.id, reason=reason, **self.workers)
        _log.warning("an attempt failed: %s", error, extra=extra)
        if span := self._record.span:
            span.note("failover", {"reason": reason, "error": error})
