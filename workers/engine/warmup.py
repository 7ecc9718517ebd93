"""Warms a runner up, and measures what its steps cost, before its cache holds anything."""

import logging
from array import array
from collections.abc import Iterable
from random import Random
from time import perf_counter

from ..cache.recurrent import StateChunk
from ..common.protocol.requests import Sampling
from ..common.protocol.worker_info import Capacity
from .runner import Runner
from .step import QueryChunk, SamplerParams, SamplingRequest, Step
from .step_costs import StepCosts, StepWork

logger = logging.getLogger(__name__)

# (sequences, tokens fed by each, of which drafts, earlier tokens)
_SHAPES = (
    *((1, 1 + drafts, drafts, 16) for drafts in (0, 1, 3, 7, 15)),
    (8, 1, 0, 16),
    (32, 1, 0, 16),
    (8, 1, 0, 1024),
    (1, 32, 0, 2048),
    (1, 32, 0, 0),
)
_LONG_PROMPTS = (96, 256, 1024)
_LONGEST_S = 0.5  # of one of those, as the last before it foretells
_REPEAT_BELOW_S = (0.15, 0.03, 0.03)


def synthetic_step(
    capacity: Capacity,
    sequences: int,
    tokens: int,
    drafts: int = 0,
    earlier: int = 0,
    vocabulary: int = 1,
) -> Step:
    """A step of about that shape, cut to fit. It overwrites memory that it does not own."""
    sequences = min(sequences, capacity.sequences, capacity.step_tokens)
    tokens = min(tokens, capacity.step_tokens // sequences, capacity.context_tokens - 1)
    earlier = min(earlier, capacity.context_tokens - 1 - tokens)
    blocks, groups = -(-(earlier + tokens) // capacity.block_size), len(capacity.windows)
    ids = array("i", (at % capacity.blocks for at in range(sequences * groups * blocks)))
    tables = [ids[at : at + blocks].tobytes() for at in range(0, len(ids), blocks)]
    params = SamplerParams(Sampling(), 0.0, 0, 0, 0, capacity.context_tokens, frozenset())
    choices, slots = Random(0).choices, capacity.states
    states = [StateChunk(at % slots, at % slots) if slots else None for at in range(sequences)]
    return Step(
        copies=(),
        spans=[
            QueryChunk(
                choices(range(vocabulary), k=tokens),
                earlier,
                tuple(tables[at::sequences]),
                state=state,
            )
            for at, state in enumerate(states)
        ],
        draws=[SamplingRequest(at, params, min(drafts, tokens - 1)) for at in range(sequences)],
    )


def calibrate(
    runner: Runner, capacity: Capacity, vocabulary: int, experts: bool, buckets: Iterable[int]
) -> StepCosts:
    """A slow device gets shorter prompts and fewer repeats. Its traffic corrects the fit later."""

    def timed(step: Step) -> float:
        started = perf_counter()
        runner.submit(step).result()
        return perf_counter() - started

    logger.info("warming up")
    # Equal tokens would choose the same experts, and so cost too little.
    steps = [synthetic_step(capacity, *shape, vocabulary) for shape in _SHAPES]
    # The first use of the cache's memory is slow, and would pass for the cost of a long context.
    timed(max(steps, key=lambda step: StepWork.of(step).context))
    seconds = [*map(timed, steps)]
    for tokens in _LONG_PROMPTS:
        if seconds[-1] * tokens / StepWork.of(steps[-1]).tokens < _LONGEST_S:
            steps.append(synthetic_step(capacity, 1, tokens, vocabulary=vocabulary))
            seconds.append(timed(steps[-1]))
    for most_s in _REPEAT_BELOW_S:  # in rounds, so that a busy moment spoils no shape
        seconds = [
            min(s, timed(step)) if s < most_s else s for step, s in zip(steps, seconds, strict=True)
        ]
    return StepCosts(zip(map(StepWork.of, steps), seconds, strict=True), experts, buckets)
