"""OpenTelemetry spans, sent where its standard variables say. Without them it is not loaded."""

import os
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from twinserve_common.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

Attributes = Mapping[str, str | int | float | None]
_EXPORT_PERIOD_MS = 1000
_LAST_EXPORT_S = 1.0


class Span:
    """Times are those of time.monotonic."""

    def __init__(self, span: "trace.Span") -> None:
        self._span = span
        context = span.get_span_context()
        self.trace_id = f"{context.trace_id:032x}"
        # Names this span as a parent, in the W3C's format.
        self.traceparent = f"00-{self.trace_id}-{context.span_id:016x}-{context.trace_flags:02x}"

    def note(
        self, event: str, attributes: Attributes | None = None, at: float | None = None
    ) -> None:
        self._span.add_event(event, _known(attributes), _wall_nanoseconds(at))

    def end(
        self,
        attributes: Attributes | None = None,
        error: str | None = None,
        at: float | None = None,
    ) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(_known(attributes))
        if error:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end(_wall_nanoseconds(at))


class Tracer:
    def __init__(self, service: str) -> None:
        is_off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
        self._provider = None if is_off or not _setting("ENDPOINT") else _new_provider(service)
        self._tracer = self._provider.get_tracer("twinserve") if self._provider else None

    def start(self, name: str, traceparent: str, at: float | None = None) -> Span | None:
        """None if it is not to be recorded. With no valid parent, it begins a trace."""
        if self._tracer is None:
            return None
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
        span = self._tracer.start_span(name, parent, start_time=_wall_nanoseconds(at))
        return Span(span) if span.is_recording() else None

    def flush(self) -> None:
        """Blocks, but not for long: a collector that is down must not hold up an exit."""
        if self._provider is not None:
            sending = threading.Thread(target=self._provider.force_flush, daemon=True)
            sending.start()
            sending.join(_LAST_EXPORT_S)


def _setting(name: str) -> str | None:
    prefix = "OTEL_EXPORTER_OTLP"
    return os.environ.get(f"{prefix}_TRACES_{name}") or os.environ.get(f"{prefix}_{name}")


def _new_provider(service: str) -> "TracerProvider":
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = f"{os.environ.get('OTEL_SERVICE_NAME') or 'twinserve'}-{service}"
    provider = TracerProvider(
        resource=Resource.create({"service.name": name}), shutdown_on_exit=False
    )
    period = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else _EXPORT_PERIOD_MS
    provider.add_span_processor(BatchSpanProcessor(_new_exporter(), schedule_delay_millis=period))
    return provider


def _new_exporter() -> "SpanExporter":
    protocol = _setting("PROTOCOL") or "http/protobuf"
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is http/protobuf or grpc, not {protocol!r}")


def _known(attributes: Attributes | None) -> dict[str, str | int | float]:
    return {name: value for name, value in (attributes or {}).items() if value is not None}


def _wall_nanoseconds(at: float | None) -> int | None:
    return None if at is None else time.time_ns() - int((time.monotonic() - at) * 1e9)
