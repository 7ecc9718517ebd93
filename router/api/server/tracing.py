"""Exports each request as OpenTelemetry spans, built when it ends and sent by a thread."""

import os
import time

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import Scope

from ...log_context import LogContext

_HTTP_PATH = "/v1/traces"


class Tracer:
    """Sends traces over OTLP. The `OTEL_*` variables set the sampler, headers and certificates."""

    def __init__(self, endpoint: str) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME", "prefixserve")
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("prefixserve")
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        """Send the remaining spans, and stop the exporter."""
        self._provider.shutdown()

    def record(self, scope: Scope, log_context: LogContext, status: int) -> None:
        """Make a span for a finished request, with a child span for each of its phases."""
        epoch = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return round((epoch + moment) * 1e9)

        route = getattr(scope.get("route"), "path", "")  # not the path, which a client chooses
        root = self._tracer.start_span(
            f"{scope['method']} {route}".strip(),
            self._propagator.extract(Headers(scope=scope)),
            SpanKind.SERVER,
            {
                "http.request.method": scope["method"],
                "http.route": route,
                "http.response.status_code": status,
                "gen_ai.request.id": log_context.id,
                "gen_ai.response.model": log_context.model or "",
                "gen_ai.usage.input_tokens": log_context.prompt_tokens,
                "gen_ai.usage.output_tokens": log_context.completion_tokens,
            },
            start_time=nanoseconds(log_context.began),
        )
        if status >= 500:
            root.set_status(StatusCode.ERROR)
        parent = set_span_in_context(root)
        for name, start, end, attributes in log_context.phases or ():
            span = self._tracer.start_span(
                name, parent, attributes=attributes, start_time=nanoseconds(start)
            )
            span.end(nanoseconds(end))
        root.end(nanoseconds(time.monotonic()))


def _exporter(endpoint: str) -> SpanExporter:
    """Return the HTTP exporter for an endpoint that ends in /v1/traces, or else the gRPC one."""
    if endpoint.endswith(_HTTP_PATH):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"))
