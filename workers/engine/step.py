"""A step is immutable data: blocks to copy, spans of tokens to feed, and draws to sample.

Prefill is a long span, a chunk is a span without a draw, decode is a span of one token, and
verification is a span whose last tokens are drafts.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..protocol.outputs import TokenLogprobs
from ..protocol.requests import Request, Sampling

MAX_STEP_DRAFTS = 256  # bounds the rows of logits


class Span(NamedTuple):
    tokens: "array[int]"
    start: int  # the position of its first token
    tables: tuple[bytes, ...]  # int32 block ids, for each cache group
    extras: object = None  # the adapter and images, as `Runner.prepare` made them


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    """The part of a draw that stays the same for a sequence's whole life."""

    sampling: Sampling
    temperature: float
    key: int  # of the noise; signed, 64 bits
    prompt_length: int
    min_length: int  # prompt included
    max_length: int
    stop_tokens: frozenset[int]
    logprobs: int = -1  # alternatives to report; -1 reports nothing


class Draw(NamedTuple):
    """Samples after each of a span's last `1 + drafts` tokens."""

    span: int
    rule: Rule
    drafts: int = 0
    history: "array[int] | None" = None  # the whole sequence, if the rule has a penalty
    masks: np.ndarray | None = None  # [1 + drafts, words] bits of the allowed tokens
    refuses_drafts: bool = False


class Scoring(NamedTuple):
    """Asks how likely `targets` are to follow a span's tokens from `offset` on."""

    span: int
    offset: int
    targets: Sequence[int]
    logprobs: int


class Step(NamedTuple):
    copies: Sequence[tuple[int, int]]  # (source, target) blocks, copied before anything else
    spans: Sequence[Span]
    draws: Sequence[Draw]  # in the order of their spans
    scorings: Sequence[Scoring] = ()


class Result(NamedTuple):
    tokens: list[list[int]]  # for each draw: accepted drafts, then its own; none if none is allowed
    logprobs: dict[int, list[TokenLogprobs]]  # by draw, for the rules that ask
    scores: list[list[TokenLogprobs]]  # for each scoring


class Runner(Protocol):
    def prepare(self, request: Request) -> object:
        """Load what the request's spans need, or raise `InvalidRequest`. Runs on any thread.

        For a request with media, the result has an attribute `features`.
        """

    def run(self, step: Step) -> Result: ...

    def resident_adapters(self) -> frozenset[bytes]: ...
