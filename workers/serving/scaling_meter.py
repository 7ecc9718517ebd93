"""Measures what the autoscaler needs to know of one worker, real or simulated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import ceil, inf
from time import monotonic

from ...configs.settings import AutoscalingSettings
from ..common.costs import compute_seconds, prefill_seconds
from ..common.protocol.events import Load
from ..common.protocol.outputs import Output
from ..common.protocol.scaling import ScalingStats


@dataclass(slots=True)
class _Timing:
    """One unfinished request."""

    prompt_tokens: int
    arrived_at_s: float
    first_token_at_s: float | None = None
    tokens: int = 0  # of one of its answers


class ScalingMeter:
    """Counts a worker's requests, and those that miss the goals.

    `observe` may run on another thread than `arrive`, `forget` and `stats`.
    """

    def __init__(self, goals: AutoscalingSettings, clock: Callable[[], float] = monotonic) -> None:
        self._ttft_goal_s = goals.ttft_goal_s or inf
        self._tpot_goal_s = goals.tpot_goal_s or inf
        self._clock = clock
        self._timings: dict[str, _Timing] = {}  # of the requests that can still meet the goals
        self._arrived = 0
        self._answered = 0
        self._missed = 0
        self._unavoidable = 0
        self._saved_s = 0.0

    def arrive(self, request_id: str, prompt_tokens: int) -> None:
        self._arrived += 1
        self._timings[request_id] = _Timing(prompt_tokens, self._clock())

    def observe(self, outputs: Iterable[Output], load: Load) -> None:
        """Take in a step's outputs."""
        for output in outputs:
            request_id = output.request_id
            if output.prefill:
                self.first_token(request_id, output.prefill.cached_tokens, load)
            if output.deltas:
                self.add_tokens(request_id, len(output.deltas[0].token_ids))
            if output.finished:
                self.finish(request_id)

    def first_token(self, request_id: str, cached_tokens: int, load: Load) -> None:
        """Judge the time to a request's first token."""
        timing = self._timings.get(request_id)
        if timing is None:
            return
        timing.first_token_at_s = self._clock()
        self._answered += 1
        self._saved_s += prefill_seconds(load.rates, 0, cached_tokens)
        if timing.first_token_at_s - timing.arrived_at_s > self._ttft_goal_s:
            self.forget(request_id)
            self._missed += 1
            steps = ceil((timing.prompt_tokens - cached_tokens) / load.step_tokens)
            prefill_s = prefill_seconds(load.rates, cached_tokens, timing.prompt_tokens)
            self._unavoidable += steps * load.rates.step_s + prefill_s > self._ttft_goal_s

    def add_tokens(self, request_id: str, tokens: int) -> None:
        if timing := self._timings.get(request_id):
            timing.tokens += tokens

    def finish(self, request_id: str) -> None:
        """Judge a finished request's mean time per token."""
        timing = self._timings.pop(request_id, None)
        if timing and timing.first_token_at_s is not None and timing.tokens > 1:
            decoding_s = self._clock() - timing.first_token_at_s
            self._missed += decoding_s > (timing.tokens - 1) * self._tpot_goal_s

    def forget(self, request_id: str) -> None:
        """Stop timing a request, such as one that was cancelled."""
        self._timings.pop(request_id, None)

    def stats(self, load: Load, requests: int, work_s: float) -> ScalingStats:
        """Return the counts, with the worker's present load and its total of work."""
        rates = load.rates
        return ScalingStats(
            arrived=self._arrived,
            work_s=work_s,
            saved_s=self._saved_s,
            answered=self._answered,
            missed=self._missed,
            unavoidable=self._unavoidable,
            requests=requests,
            backlog_s=compute_seconds(rates, load.prefill_tokens, load.prefill_pairs),
            fullness=max(load.blocks_used / load.blocks_total, load.decoding / load.max_sequences),
            step_s=rates.step_s,
            decoding_s=compute_seconds(rates, load.decoding, context_tokens=load.context_tokens),
        )
