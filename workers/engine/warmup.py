"""Warms a runner up and measures what its steps cost, before its cache holds anything."""

import logging
from array import array
from collections.abc import Iterable
from random import Random
from time import perf_counter
from typing import Protocol

from ..cache.recurrent import StateChunk
from ..common.protocol.requests import Sampling
from ..common.protocol.worker_info import Capacity
from .runner import Runner
from .step import QueryChunk, SamplerParams, SamplingRequest, Step
from .step_costs import StepCosts, StepWork

logger = logging.getLogger(__name__)

# Each shape is (sequences, tokens fed by each, how many of those are drafts, context tokens).
_SHAPES = (
    *((1, 1 + drafts, drafts, 16) for drafts in (0, 1, 3, 7, 15)),
    (8, 1, 0, 16),
    (32, 1, 0, 16),
    (8, 1, 0, 1024),
    (1, 32, 0, 2048),
    (1, 32, 0, 0),
)
_LONG_PROMPTS = (96, 256, 1024)
_MAX_PROMPT_S = 0.5  # a long prompt is skipped if the step before it predicts more than this
_REPEAT_BELOW_S = (0.15, 0.03, 0.03)  # in each round of repeats, only faster steps run again


def synthetic_step(
    capacity: Capacity,
    sequences: int,
    tokens: int,
    drafts: int = 0,
    earlier: int = 0,
    vocabulary: int = 1,
) -> Step:
    """Return a step of about that shape, cut to fit. It overwrites KV that it does not own.

    Each sequence feeds `tokens`, the last `drafts` of them as drafts, after `earlier` tokens.
    """
    sequences = min(sequences, capacity.sequences, capacity.step_tokens)
    tokens = min(tokens, capacity.step_tokens // sequences, capacity.context_tokens - 1)
    earlier = min(earlier, capacity.context_tokens - 1 - tokens)
    blocks_each = -(-(earlier + tokens) // capacity.block_size)
    num_blocks = sequences * len(capacity.windows) * blocks_each
    block_ids = array("i", (index % capacity.blocks for index in range(num_blocks)))
    tables = [block_ids[i : i + blocks_each].tobytes() for i in range(0, num_blocks, blocks_each)]
    params = SamplerParams(Sampling(), 0.0, 0, 0, 0, capacity.context_tokens, frozenset())
    rng = Random(0)
    query_chunks, requests = [], []
    for index in range(sequences):
        state = None
        if capacity.states:
            slot = index % capacity.states
            state = StateChunk(slot, slot)
        token_ids = rng.choices(range(vocabulary), k=tokens)
        its_tables = tuple(tables[index::sequences])
        query_chunks.append(QueryChunk(token_ids, earlier, its_tables, state=state))
        requests.append(SamplingRequest(index, params, min(drafts, tokens - 1)))
    return Step((), query_chunks, requests)


Timings = list[tuple[StepWork, float]]  # the work and the seconds of each step


class TimingStore(Protocol):
    """Keeps timings from one start to the next."""

    def load(self) -> Timings | None: ...

    def save(self, timings: Timings) -> None: ...


def calibrate(
    runner: Runner,
    capacity: Capacity,
    vocabulary: int,
    experts: bool,
    buckets: Iterable[int],
    store: TimingStore | None = None,
) -> StepCosts:
    """Return a cost model fitted to timed steps, which run only if `store` has none.

    Real traffic corrects the fit later.
    """
    timings = store.load() if store else None
    if timings is None:
        timings = _time_steps(runner, capacity, vocabulary)
        if store:
            store.save(timings)
    return StepCosts(timings, experts, buckets)


def _time_steps(runner: Runner, capacity: Capacity, vocabulary: int) -> Timings:
    """Time steps of various shapes. A slow device gets shorter prompts and fewer repeats."""

    def timed(step: Step) -> float:
        started = perf_counter()
        runner.submit(step).result()
        return perf_counter() - started

    logger.info("warming up")
    # The tokens are random, since equal ones would choose the same experts and cost too little.
    steps = [synthetic_step(capacity, *shape, vocabulary) for shape in _SHAPES]
    # The first use of the cache's memory is slow, and would pass for the cost of a long context.
    timed(max(steps, key=lambda step: StepWork.of(step).context))
    seconds = [timed(step) for step in steps]
    for tokens in _LONG_PROMPTS:
        if seconds[-1] * tokens / StepWork.of(steps[-1]).tokens < _MAX_PROMPT_S:
            steps.append(synthetic_step(capacity, 1, tokens, vocabulary=vocabulary))
            seconds.append(timed(steps[-1]))
    for limit_s in _REPEAT_BELOW_S:  # in rounds, so that one busy moment spoils no shape
        for index, step in enumerate(steps):
            if seconds[index] < limit_s:
                seconds[index] = min(seconds[index], timed(step))
    return list(zip(map(StepWork.of, steps), seconds, strict=True))
