"""Estimates how long the work that is queued at a worker will take."""

from ...workers.common.costs import compute_seconds
from ...workers.common.protocol.events import Load


def backlog_s(load: Load) -> float:
    """Return the time to compute all the prompt tokens that wait at a worker."""
    return compute_seconds(load.rates, load.prefill_tokens, load.prefill_pairs)


def first_step_s(load: Load) -> float:
    """Return the part of `backlog_s` that the worker's current step takes."""
    return backlog_s(load) * load.step_tokens / max(load.step_tokens, load.prefill_tokens)
