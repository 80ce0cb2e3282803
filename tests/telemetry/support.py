"""Reads what a server exports: scrapes, and spans through OTLP receivers on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from prometheus_client.parser import text_string_to_metric_families

KEY, ADMIN_KEY, MODEL_NAME, SECRET_WORD = "a-key", "an-admin-key", "observed", "marzipan"


class Scraped:
    def __init__(self, response):
        families = text_string_to_metric_families(response.raise_for_status().text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series with these labels, of which there must be some."""
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"there is no {name} with {labels}"
        return sum(sample.value for sample in found)


@dataclass(frozen=True)
class Received:
    service: str
    span: Span

    @property
    def attributes(self):
        return _plain(self.span.attributes)


def _plain(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Collector:
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for group in request.resource_spans:
            service = _plain(group.resource.attributes)["service.name"]
            self.spans += [Received(service, s) for scope in group.scope_spans for s in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """By name."""
        return {s.span.name: s for s in self.spans if s.span.trace_id.hex() == trace_id}


@contextmanager
def collect_over_http():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        collector.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield collector
        finally:
            server.shutdown()


@contextmanager
def collect_over_grpc():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None)
