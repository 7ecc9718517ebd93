"""Predicts how long work takes on a worker, from the rates that the worker has measured.

The scheduler, the cache's tiers, the router and the simulator all use these functions, so that a
router expects of a worker what that worker will do.
"""

from math import sqrt

from .protocol.events import Rates


def prefill_pairs(start: int, end: int) -> int:
    """Return how many (token, earlier token) pairs attention visits for tokens `start:end`."""
    return (end - start) * (end + start - 1) // 2


def compute_seconds(
    rates: Rates, tokens: float, pairs: float = 0, context_tokens: float = 0
) -> float:
    """Return the time that some work adds to a step, beyond the step's fixed cost.

    `tokens` are fed to the model. `pairs` are the attention pairs of the prompt tokens among them,
    and `context_tokens` are the earlier tokens that the decoding sequences read.
    """
    return tokens * rates.token_s + pairs * rates.pair_s + context_tokens * rates.context_s


def step_seconds(rates: Rates, tokens: float, pairs: float = 0, context_tokens: float = 0) -> float:
    """Return the duration of a whole step: its fixed cost plus `compute_seconds`."""
    return rates.step_s + compute_seconds(rates, tokens, pairs, context_tokens)


def prefill_seconds(rates: Rates, start: int, end: int) -> float:
    """Return the time to compute a prompt's tokens `start:end`, without the steps' fixed cost."""
    return compute_seconds(rates, end - start, prefill_pairs(start, end))


def prefill_tokens_within(rates: Rates, start: int, end: int, seconds: float) -> int:
    """Return how many of a prompt's tokens `start:end` can be computed in `seconds`."""
    if prefill_seconds(rates, start, end) <= seconds:
        return end - start
    if seconds <= 0:
        return 0
    # n tokens take n * linear_s + n * n * pair_s / 2. This form of that quadratic's root also
    # holds when pair_s is zero.
    linear_s = rates.token_s + (start - 0.5) * rates.pair_s
    return int(2 * seconds / (linear_s + sqrt(linear_s**2 + 2 * rates.pair_s * seconds)))


def seconds_saved_by_loading(rates: Rates, start: int, end: int, load_s: float) -> float:
    """Return how much sooner the KV of tokens `start:end` is ready if loaded and not computed.

    `load_s` is the time of the load, from a tier or a peer. The KV should be loaded only if the
    result is above zero.
    """
    return prefill_seconds(rates, start, end) - load_s
