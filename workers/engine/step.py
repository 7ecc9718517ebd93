"""What the engine sends to the model runner for one step, and what comes back.

A step is KV blocks to copy, tokens to feed, and requests to sample from the logits. Decoding
sequences travel as the columns of `DecodeRows`, and every other sequence as a `QueryChunk`. Either
kind may end in draft tokens, which the step verifies. Steps and results hold only plain values, so
msgspec can carry them to another process as they are.
"""

from collections.abc import Mapping, Sequence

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
        """Return the tokens that may not come next in an answer of that length."""
        return self.always if generated_tokens else self.always | self.at_start


class ImageKey(Struct, frozen=True):
    """Identifies an image's features. Requests with different cache salts never share them."""

    salt: str
    digest: bytes
    tokens: int  # how many image tokens the features replace
    grid: tuple[int, int] = (0, 0)  # as in `Media`


class ImageRows(Struct, frozen=True):
    """An image's feature rows from `first` on replace the embeddings of a chunk at `offsets`."""

    image: ImageKey
    first: int
    offsets: list[int]


class QueryChunk(Struct, frozen=True, gc=False):
    """Consecutive tokens of one sequence that a step feeds, such as a chunk of a prompt."""

    tokens: list[int]
    start: int  # the position of the first token
    tables: tuple[bytes, ...]  # the block table of each cache group, as int32
    adapter: bytes | None = None  # the digest of the LoRA adapter
    images: tuple[ImageRows, ...] = ()
    state: StateChunk | None = None  # if the model has recurrent layers
    rotary_shift: int = 0  # the sum of `Media.rotary_shift` over the images before `start`


class SamplerParams(Struct, frozen=True):
    """The sampler's inputs that stay the same for a sequence's whole life."""

    sampling: Sampling
    temperature: float
    key: int  # seeds the sampling noise; signed, 64 bits
    prompt_length: int
    min_length: int  # both lengths include the prompt
    max_length: int
    stop_tokens: frozenset[int]
    logprobs: int = -1  # how many alternatives to report; -1 reports no logprobs at all


class SamplingRequest(Struct, frozen=True, gc=False):
    """Asks for a token after each of a chunk's last `1 + drafts` tokens."""

    chunk_index: int  # in `Step.chunks`
    params: SamplerParams
    drafts: int = 0  # how many of the chunk's last tokens are drafts
    history: bytes = b""  # as in `Constraint`
    masks: bytes = b""
    refuses_drafts: bool = False


class PromptLogprobsRequest(Struct, frozen=True):
    """Asks how likely `targets` are to follow a chunk's tokens from `offset` on."""

    chunk_index: int  # in `Step.chunks`
    offset: int
    targets: list[int]
    logprobs: int  # how many alternatives to report


class Constraint(Struct, frozen=True, gc=False):
    """The sampler's inputs that depend on a sequence's last token."""

    history: bytes = b""  # the whole sequence as int32, if there is a penalty
    masks: bytes = b""  # int32 [1 + drafts, words]: a bit for each allowed token, if any is banned


Constraints = Mapping[int, Constraint]  # by row of `DecodeRows`, for the rows that have one


class DecodeRows(Struct, frozen=True):
    """The decoding sequences of a step, as columns. They come before the step's chunks.

    A row feeds its sequence's last token and then k drafts, often none. Each is sampled from.
    """

    tokens: bytes = b""  # int32: the 1 + k token ids of each row in turn
    starts: bytes = b""  # int32: the position of each row's first token
    tables: Sequence[Sequence[bytes]] = ()  # for each cache group, each row's block table
    params: Sequence[SamplerParams] = ()
    adapters: Sequence[bytes | None] = ()
    states: Sequence[StateChunk] = ()  # if the model has recurrent layers
    # If true, each row's first token is an index into the previous step's `StepResult.tokens`, and
    # the runner looks its id up on the device. Only a model with a head has drafts in either step
    # then. `starts` and `states` count none of that step's as accepted, and the runner adds them.
    carried: bool = False
    constraints: Constraints | None = {}  # None if `Runner.constrain` will bring them
    query_lens: bytes = b""  # int32: 1 + k for each row; empty if no row has drafts
    rotary_shifts: bytes = b""  # int32: as in `QueryChunk`; empty if it is 0 for every row
    head_rows: bytes = b""  # int32: the rows whose drafts are placeholders, for the head to fill

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // 4

    def __len__(self) -> int:
        return len(self.params)


NO_DECODES = DecodeRows()


class Step(Struct, frozen=True):
    """One forward pass, and the sampling that follows it."""

    copies: Sequence[tuple[int, int]]  # (source, target) blocks, copied before anything else
    chunks: Sequence[QueryChunk]
    sampling_requests: Sequence[SamplingRequest]  # in the order of their chunks
    prompt_logprobs_requests: Sequence[PromptLogprobsRequest] = ()
    decodes: DecodeRows = NO_DECODES


class HeadLimits(Struct, frozen=True):
    """What a model's drafting head can do at once."""

    kind: str
    max_drafts: int  # for one row
    max_rows: int
    pass_tokens: int  # if above 1, it writes this many slots from a row's start, for any drafts


class HeadDrafts(Struct, frozen=True):
    """One more draft for each row, from the model's head."""

    tokens: list[int]  # -1 where the head allowed none
    confidences: list[float]  # from 0 to 1


class StepResult(Struct, frozen=True):
    """What a step sampled: first for each decoding row, and then for each sampling request."""

    tokens: list[list[int]]  # the accepted drafts and one new token; empty if none was allowed
    last_tokens: bytes  # int32: the last of each of those lists, or -1
    logprobs: dict[int, list[TokenLogprobs]]  # by index into `tokens`, where they were asked for
    prompt_logprobs: list[list[TokenLogprobs]]  # for each `PromptLogprobsRequest`
