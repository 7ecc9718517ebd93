"""Warms a runner up, and measures what its steps cost, before its cache holds anything."""

from array import array
from collections.abc import Iterable
from random import Random
from time import perf_counter

from ..cache.recurrent import StateSpan
from ..protocol.card import Capacity
from ..protocol.requests import Sampling
from .costs import StepCosts, Work
from .runner import Runner
from .step import Draw, DrawParams, Span, Step

# (sequences, tokens fed by each, of which drafts, earlier tokens)
_SHAPES = (
    *((1, 1 + drafts, drafts, 16) for drafts in (0, 1, 3, 7, 15)),
    (8, 1, 0, 16),
    (32, 1, 0, 16),
    (8, 1, 0, 1024),
    (1, 32, 0, 0),
    (1, 32, 0, 2048),
    (1, 256, 0, 0),
    (1, 1024, 0, 0),
)
_MOST_REPEATS = 4
_REPEAT_S = 0.05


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
    params = DrawParams(Sampling(), 0.0, 0, 0, 0, capacity.context_tokens, frozenset())
    choices, slots = Random(0).choices, capacity.states
    states = [StateSpan(at % slots, at % slots) if slots else None for at in range(sequences)]
    return Step(
        copies=(),
        spans=[
            Span(
                choices(range(vocabulary), k=tokens),
                earlier,
                tuple(tables[at::sequences]),
                state=state,
            )
            for at, state in enumerate(states)
        ],
        draws=[Draw(at, params, min(drafts, tokens - 1)) for at in range(sequences)],
    )


def calibrate(
    runner: Runner, capacity: Capacity, vocabulary: int, experts: bool, buckets: Iterable[int]
) -> StepCosts:
    # Equal tokens would choose the same experts, and so cost too little.
    steps = [synthetic_step(capacity, *shape, vocabulary) for shape in _SHAPES]
    durations: list[list[float]] = [[] for _ in steps]
    runner.submit(steps[0]).result()
    for repeat in range(_MOST_REPEATS):  # in rounds, so that a busy moment spoils no shape
        for step, seconds in zip(steps, durations, strict=True):
            if repeat < 2 or min(seconds) < _REPEAT_S:
                started = perf_counter()
                runner.submit(step).result()
                seconds.append(perf_counter() - started)
    return StepCosts(zip(map(Work.of, steps), map(min, durations), strict=True), experts, buckets)
