"""The spans of the traced requests on one gateway's stream."""

from twinserve.v1.worker_pb2 import AddRequest
from twinserve_common.telemetry.tracing import Span
from twinserve_decode.request import Ending, Output
from twinserve_engine.telemetry import WorkerTelemetry


class DecodeSpans:
    def __init__(self, telemetry: WorkerTelemetry) -> None:
        self._telemetry = telemetry
        # By request id, each with the position of its first token.
        self._open: dict[int, tuple[Span, int]] = {}

    def begin(self, add: AddRequest) -> None:
        if span := self._telemetry.continue_trace("decode", add.traceparent):
            self._open[add.request_id] = span, len(add.token_ids)

    def follow(self, outputs: list[Output]) -> None:
        if not self._open:
            return
        for output in outputs:
            if traced := self._open.get(output.request_id):
                span, first_position = traced
                if output.position == first_position:
                    span.note("first token")
                if output.ending is not None:
                    # The error of an invalid grammar may quote the client.
                    error = output.error if output.ending is Ending.FAILED else None
                    self.end(output.request_id, output.ending.name.lower(), error)

    def end(self, request_id: int, ending: str = "cancelled", error: str | None = None) -> None:
        if traced := self._open.pop(request_id, None):
            traced[0].end({"twinserve.ending": ending}, error)

    def close(self) -> None:
        for request_id in list(self._open):
            self.end(request_id)
