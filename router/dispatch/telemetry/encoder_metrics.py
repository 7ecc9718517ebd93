"""The Prometheus metrics of a router's embedding and rerank requests."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from ....workers.common.protocol.encoding import Encoded

CLIENT_LEFT = 499  # the status under which a cancelled request is counted
_SECONDS = [2.0**power for power in range(-9, 8)]
_FRACTIONS = [tenths / 10 for tenths in range(1, 11)]


class EncoderInstruments:
    """One router's metrics for all its encoders."""

    def __init__(self, registry: CollectorRegistry) -> None:
        options: dict[str, Any] = {"namespace": "prefixserve_encoder", "registry": registry}
        self.requests = Counter(
            "requests", "Embedding and rerank requests, by status.", ["model", "status"], **options
        )
        options["labelnames"] = ["model"]
        self.tokens = Counter("tokens", "Tokens of the requests that were answered.", **options)
        self.failovers = Counter("failovers", "Requests sent again for a lost worker.", **options)
        self.latency = Histogram(
            "request_duration_seconds", "From dispatch to the answer.", buckets=_SECONDS, **options
        )
        self.pass_duration = Histogram(
            "batch_duration_seconds", "Of one forward pass.", buckets=_SECONDS, **options
        )
        self.fill = Histogram(
            "batch_fill_ratio", "A pass's tokens over its capacity.", buckets=_FRACTIONS, **options
        )

    def start(self, model: str) -> None:
        """Create a model's series, so that they exist before its first request."""
        for status in (200, 400, 429, CLIENT_LEFT, 500, 503):
            self.requests.labels(model, status)
        for series in (self.tokens, self.failovers, self.latency, self.pass_duration, self.fill):
            series.labels(model)

    def answered(self, model: str, answer: Encoded, duration_s: float) -> None:
        """Count an answered request, and the forward passes that its answer reports."""
        self.tokens.labels(model).inc(answer.tokens)
        self.latency.labels(model).observe(duration_s)
        for forward_pass in answer.passes:
            self.fill.labels(model).observe(forward_pass.fill)
            self.pass_duration.labels(model).observe(forward_pass.duration_s)
