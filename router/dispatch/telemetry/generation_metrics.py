"""The Prometheus metrics and log lines of a router's generations. They hold no prompt or answer."""

import logging
import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from ....workers.common.protocol.errors import RequestError
from ....workers.common.protocol.outputs import Output
from ...log_context import request_log
from ..routed_request import RoutedRequest
from .phases import phases_of

_FAILURES = {400: "invalid", 404: "invalid", 429: "overloaded", 503: "unavailable", 408: "timeout"}
OUTCOMES = ("stop", "length", "cancelled", "error", *dict.fromkeys(_FAILURES.values()))
_SECONDS = (*(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)), 1000)

_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that were started.",
    "cached_tokens": "Prompt tokens that were found in a worker's cache.",
    "predicted_cached_tokens": "Prompt tokens that the router expected to find there.",
    "generation_tokens": "Tokens generated.",
    "failovers": "Requests moved from a lost worker.",
    "split_prefills": "Prompts that a prefill worker computed.",
}
_HISTOGRAMS = {
    "time_to_first_token": "From dispatch to a request's first output.",
    "time_per_output_token": "A finished request's mean time for a token after the first.",
    "queue_wait": "What a request waited at its worker before it began to run.",
    "request_duration": "From dispatch to a finished request's last output.",
}


class GenerationInstruments:
    """One router's metrics for all its generating models."""

    def __init__(self, registry: CollectorRegistry) -> None:
        options: dict[str, Any] = {"namespace": "prefixserve", "registry": registry}
        self.counters = {
            name: Counter(name, text, ["model"], **options) for name, text in _COUNTERS.items()
        }
        self.histograms = {
            name: Histogram(name, text, ["model"], unit="seconds", buckets=_SECONDS, **options)
            for name, text in _HISTOGRAMS.items()
        }
        self.requests = Counter(
            "requests", "Generations, by how they ended.", ["model", "outcome"], **options
        )


class GenerationMetrics:
    """Records the requests of one model in the router's metrics, request log and traces."""

    def __init__(self, instruments: GenerationInstruments, model: str) -> None:
        self._model = model
        self._counters = {name: c.labels(model) for name, c in instruments.counters.items()}
        self._histograms = {name: h.labels(model) for name, h in instruments.histograms.items()}
        self._outcomes = {name: instruments.requests.labels(model, name) for name in OUTCOMES}

    def output(self, state: RoutedRequest, output: Output, predicted_cached_tokens: int) -> None:
        """Count an output's tokens and, for a request's first output, its prompt and its wait."""
        counters = self._counters
        if prefill := output.prefill:
            state.first_output_at = time.monotonic()
            counters["prompt_tokens"].inc(state.routing_request.prompt_tokens)
            counters["cached_tokens"].inc(prefill.cached_tokens)
            counters["predicted_cached_tokens"].inc(predicted_cached_tokens)
            self._histograms["queue_wait"].observe(prefill.queue_s)
            self._histograms["time_to_first_token"].observe(
                state.first_output_at - state.arrived_at
            )
        counters["generation_tokens"].inc(sum(len(delta.token_ids) for delta in output.deltas))

    def failover(self) -> None:
        self._counters["failovers"].inc()

    def split_prefill(self) -> None:
        self._counters["split_prefills"].inc()

    def ended(self, state: RoutedRequest, error: RequestError | None, finished: bool) -> None:
        """Count and log a request that has finished, failed or been cancelled."""
        now = time.monotonic()
        transcript = state.transcript
        if finished:
            outcome = transcript.finish_reason
            self._histograms["request_duration"].observe(now - state.arrived_at)
            later_tokens = transcript.tokens / transcript.request.n - 1
            if state.first_output_at and later_tokens > 0:
                per_token_s = (now - state.first_output_at) / later_tokens
                self._histograms["time_per_output_token"].observe(per_token_s)
        else:
            outcome = _FAILURES.get(error.status, "error") if error else "cancelled"
        self._outcomes[outcome].inc()
        self._add_to_log_context(state)
        if request_log.isEnabledFor(logging.INFO):
            self._log(state, outcome, now)

    def _add_to_log_context(self, state: RoutedRequest) -> None:
        log_context = state.log_context
        log_context.generations += 1
        log_context.prompt_tokens += state.routing_request.prompt_tokens
        log_context.completion_tokens += state.transcript.tokens
        if log_context.phases is not None:
            log_context.phases += phases_of(state)

    def _log(self, state: RoutedRequest, outcome: str, now: float) -> None:
        prefill = state.transcript.prefill
        first_at = state.first_output_at
        state.log_context.log(
            id=state.request_id,
            model=self._model,
            tenant=state.transcript.request.tenant.id or None,
            worker=state.worker_id or None,
            outcome=outcome,
            prompt_tokens=state.routing_request.prompt_tokens,
            cached_tokens=prefill.cached_tokens if prefill else 0,
            completion_tokens=state.transcript.tokens,
            failovers=state.moves,
            queue_s=round(prefill.queue_s, 4) if prefill else None,
            first_token_s=round(first_at - state.arrived_at, 4) if first_at else None,
            total_s=round(now - state.arrived_at, 4),
        )
