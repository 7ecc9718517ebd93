"""A step is blocks to copy, spans of tokens to feed, and draws to sample.

Prefill is a long span, a chunk is a span without a draw, decode is a span of one token, and
verification is a span whose last tokens are drafts. Steps and results hold only plain values, so
msgspec can carry them to another process as they are.
"""

from collections.abc import Sequence

from msgspec import Struct

from ..cache.recurrent import StateSpan
from ..protocol.outputs import TokenLogprobs
from ..protocol.requests import Sampling

MAX_STEP_DRAFTS = 256  # bounds the rows of logits


class ImageKey(Struct, frozen=True):
    salt: str
    digest: bytes
    tokens: int


class ImageRows(Struct, frozen=True):
    """An image's features, from row `first` on, stand for a span's tokens at `offsets`."""

    image: ImageKey
    first: int
    offsets: list[int]


class Span(Struct, frozen=True, gc=False):
    tokens: list[int]
    start: int  # the position of its first token
    tables: tuple[bytes, ...]  # int32 block ids, for each cache group
    adapter: bytes | None = None  # its digest
    images: tuple[ImageRows, ...] = ()
    state: StateSpan | None = None  # if the model has recurrent layers


class DrawParams(Struct, frozen=True):
    """The part of a draw that stays the same for a sequence's whole life."""

    sampling: Sampling
    temperature: float
    key: int  # of the noise; signed, 64 bits
    prompt_length: int
    min_length: int  # prompt included
    max_length: int
    stop_tokens: frozenset[int]
    logprobs: int = -1  # alternatives to report; -1 reports nothing


class Draw(Struct, frozen=True, gc=False):
    """Samples after each of a span's last `1 + drafts` tokens."""

    span: int
    params: DrawParams
    drafts: int = 0
    history: bytes = b""  # the whole sequence as int32, if there is a penalty
    masks: bytes = b""  # int32 [1 + drafts, words] bits of the allowed tokens, under a grammar
    refuses_drafts: bool = False


class Scoring(Struct, frozen=True):
    """Asks how likely `targets` are to follow a span's tokens from `offset` on."""

    span: int
    offset: int
    targets: list[int]
    logprobs: int


class Step(Struct, frozen=True):
    copies: Sequence[tuple[int, int]]  # (source, target) blocks, copied before anything else
    spans: Sequence[Span]
    draws: Sequence[Draw]  # in the order of their spans
    scorings: Sequence[Scoring] = ()


class Result(Struct, frozen=True):
    tokens: list[list[int]]  # for each draw: accepted drafts, then its own; none if none is allowed
    logprobs: dict[int, list[TokenLogprobs]]  # by draw, for those that ask
    scores: list[list[TokenLogprobs]]  # for each scoring
