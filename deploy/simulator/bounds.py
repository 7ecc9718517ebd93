"""Reference figures that need no replay: a pooled cache's hit rate, the least TTFT and capacity."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from math import ceil
from statistics import fmean

from ...workers.common.costs import compute_seconds, prefill_pairs, prefill_seconds
from .profile import Profile
from .trace import Arrival, Trace


def pooled_hit_rate(trace: Trace, profile: Profile, workers: int) -> float:
    """Return the hit rate of one LRU cache of prompts that is as large as all the workers'."""
    in_memory = workers * (profile.cache_tokens + profile.host_cache_tokens)
    on_disk = ceil(workers / profile.workers_per_disk) * profile.disk_cache_tokens
    # A disk holds copies of what is in memory, so the two sizes do not add up.
    hits = _hits(trace.arrivals, max(in_memory, on_disk), trace.block_size)
    return sum(hits) / sum(arrival.prompt_tokens for arrival in trace.arrivals)


def floor_ttft_s(trace: Trace, profile: Profile) -> float:
    """Return the mean TTFT if all earlier prompts were cached and no request ever waited."""
    seen: set[bytes] = set()
    times_s = []
    for arrival in trace.arrivals:
        reusable = arrival.hashes[: (arrival.prompt_tokens - 1) // trace.block_size]
        cached = trace.block_size * len(list(takewhile(seen.__contains__, reusable)))
        times_s.append(prompt_seconds(profile, cached, arrival.prompt_tokens))
        seen.update(arrival.hashes)
    return fmean(times_s)


def prompt_seconds(profile: Profile, cached_tokens: int, prompt_tokens: int) -> float:
    """Return the time that an idle worker takes to compute the rest of a prompt."""
    rates = profile.rates()
    steps = ceil((prompt_tokens - cached_tokens) / profile.max_step_tokens)
    return steps * rates.step_s + prefill_seconds(rates, cached_tokens, prompt_tokens)


def capacity_speed(trace: Trace, profile: Profile, workers: int) -> float:
    """Return the trace speed at which round robin's workers just keep up, with every step full.

    Tiers do not count, so fleets with and without them get the same traffic at the same load.
    """
    work_s = 0.0
    for worker in range(workers):
        arrivals = trace.arrivals[worker::workers]
        hits = _hits(arrivals, profile.cache_tokens, trace.block_size)
        work_s += sum(
            _work_s(arrival, cached, profile)
            for arrival, cached in zip(arrivals, hits, strict=True)
        )
    return workers * trace.duration_s / work_s


def _hits(arrivals: Iterable[Arrival], cache_tokens: int, block_size: int) -> Iterator[int]:
    """Yield how many tokens of each prompt an LRU cache of this size would hold."""
    cache: OrderedDict[bytes, None] = OrderedDict()
    for arrival in arrivals:
        reusable = arrival.hashes[: (arrival.prompt_tokens - 1) // block_size]
        yield block_size * len(list(takewhile(cache.__contains__, reusable)))
        for block in reversed(arrival.hashes):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > cache_tokens // block_size:
            cache.popitem(last=False)


def _work_s(arrival: Arrival, cached_tokens: int, profile: Profile) -> float:
    """Return the time that a request takes of a worker whose steps are all full."""
    prompt = arrival.prompt_tokens
    output = arrival.output_tokens
    fed_tokens = prompt - cached_tokens + output
    context_tokens = output * (prompt + output / 2)  # summed over its decoding steps
    # The request's share of the steps, by whichever limit of a step it uses the most.
    steps = max(
        fed_tokens / profile.max_step_tokens,
        output / profile.max_running_sequences,
        context_tokens / profile.cache_tokens,
    )
    pairs = prefill_pairs(cached_tokens, prompt)
    return steps * profile.step_s + compute_seconds(
        profile.rates(), fed_tokens, pairs, context_tokens
    )
