"""How long work takes, by a worker's measured rates."""

from ...workers.common.protocol.events import Load, Rates


def prefill_pairs(cached_tokens: int, prompt_tokens: int) -> int:
    """The (token, earlier token) pairs among a prompt's uncached tokens."""
    return (prompt_tokens - cached_tokens) * (prompt_tokens + cached_tokens - 1) // 2


def compute_s(rates: Rates, start: int, end: int) -> float:
    """For a prompt's tokens `start:end`, without the fixed cost of the steps."""
    return (end - start) * rates.token_s + prefill_pairs(start, end) * rates.pair_s


def backlog_s(load: Load) -> float:
    return load.prefill_tokens * load.rates.token_s + load.prefill_pairs * load.rates.pair_s


def first_step_s(load: Load) -> float:
    """The part of the backlog that one step takes."""
    return backlog_s(load) * load.step_tokens / max(load.step_tokens, load.prefill_tokens)


def decode_step_s(rates: Rates, sequences: int, context_tokens: int) -> float:
    return rates.step_s + sequences * rates.token_s + context_tokens * rates.context_s


def pace_s(load: Load) -> float:
    """For each token of a full step."""
    return max(1e-9, load.rates.token_s + load.rates.step_s / load.step_tokens)
