"""A step is blocks to copy, spans of tokens to feed, and draws to sample.

Prefill is a long span, a chunk is a span without a draw, decode is a span of one token, and
verification is a span whose last tokens are drafts. Most sequences only feed one token and draw
one, so those travel as columns. Steps and results hold only plain values, which msgspec can carry
to another process as they are.
"""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from ..cache.recurrent import StateChunk
from ..common.protocol.outputs import TokenLogprobs
from ..common.protocol.requests import Sampling

MAX_STEP_DRAFTS = 256  # bounds the rows of logits


class SuppressedTokens(Struct, frozen=True):
    """A generation config's `suppress_tokens` and `begin_suppress_tokens`."""

    always: frozenset[int] = frozenset()
    at_start: frozenset[int] = frozenset()  # only as the first token of an answer

    def after(self, generated_tokens: int) -> frozenset[int]:
        """Those that may not follow so many tokens of an answer."""
        return self.always if generated_tokens else self.always | self.at_start


class ImageKey(Struct, frozen=True):
    salt: str
    digest: bytes
    tokens: int


class ImageRows(Struct, frozen=True):
    """An image's features, from row `first` on, stand for a span's tokens at `offsets`."""

    image: ImageKey
    first: int
    offsets: list[int]


class QueryChunk(Struct, frozen=True, gc=False):
    tokens: list[int]
    start: int  # the position of its first token
    tables: tuple[bytes, ...]  # int32 block ids, for each cache group
    adapter: bytes | None = None  # its digest
    images: tuple[ImageRows, ...] = ()
    state: StateChunk | None = None  # if the model has recurrent layers


class SamplerParams(Struct, frozen=True):
    """The part of a draw that stays the same for a sequence's whole life."""

    sampling: Sampling
    temperature: float
    key: int  # of the noise; signed, 64 bits
    prompt_length: int
    min_length: int  # prompt included
    max_length: int
    stop_tokens: frozenset[int]
    logprobs: int = -1  # alternatives to report; -1 reports nothing


class SamplingRequest(Struct, frozen=True, gc=False):
    """Samples after each of a span's last `1 + drafts` tokens."""

    span: int
    params: SamplerParams
    drafts: int = 0
    history: bytes = b""  # the whole sequence as int32, if there is a penalty
    masks: bytes = b""  # int32 [1 + drafts, words] bits of the allowed tokens, under a grammar
    refuses_drafts: bool = False


class PromptLogprobsRequest(Struct, frozen=True):
    """Asks how likely `targets` are to follow a span's tokens from `offset` on."""

    span: int
    offset: int
    targets: list[int]
    logprobs: int


class Constraint(Struct, frozen=True, gc=False):
    """The fields of a `SamplingRequest` that depend on the last token of its sequence."""

    history: bytes = b""
    masks: bytes = b""


Constraints = Mapping[int, Constraint]  # by row of `DecodeRows`, for those that have one


class DecodeRows(Struct, frozen=True):
    """Each row is a span of one token with a draw. They come before a step's other spans."""

    tokens: bytes = b""  # int32 ids
    starts: bytes = b""  # int32
    tables: Sequence[Sequence[bytes]] = ()  # for each cache group, each row's
    params: Sequence[SamplerParams] = ()
    adapters: Sequence[bytes | None] = ()
    states: Sequence[StateChunk] = ()  # if the model has recurrent layers
    carried: bool = False
    """`tokens` holds no ids, but numbers the draws of the step before, which had no drafts.

    A step's draws are numbered through its `decodes`, and then through its `draws`.
    """
    constraints: Constraints | None = {}  # None until `Runner.constrain` brings them
    query_lens: bytes = b""  # int32, 1 + drafts for each row; empty if no row has drafts

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // 4

    def __len__(self) -> int:
        return len(self.params)


NO_DECODES = DecodeRows()


class Step(Struct, frozen=True):
    copies: Sequence[tuple[int, int]]  # (source, target) blocks, copied before anything else
    spans: Sequence[QueryChunk]
    draws: Sequence[SamplingRequest]  # in the order of their spans
    scorings: Sequence[PromptLogprobsRequest] = ()
    decodes: DecodeRows = NO_DECODES


class StepResult(Struct, frozen=True):
    tokens: list[list[int]]  # for each draw: accepted drafts, then its own; none if none is allowed
    logprobs: dict[int, list[TokenLogprobs]]  # by a draw's number, for those that ask
    scores: list[list[TokenLogprobs]]  # for each scoring
    decoded: list[int] = []  # for each row of the decodes; -1 if no token is allowed

    def last_tokens(self) -> np.ndarray:
        """By the numbers of the draws."""
        others = [tokens[-1] if tokens else -1 for tokens in self.tokens]
        return np.frombuffer(array("i", self.decoded + others), np.int32)
