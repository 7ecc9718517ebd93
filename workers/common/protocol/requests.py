"""A generation request as a worker receives it: tokenized, with every default resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .peers import Fetch


@dataclass(frozen=True, slots=True)
class Sampling:
    """A request's sampling parameters."""

    temperatures: tuple[float, ...] = (1.0,)  # one for each answer; 0 is greedy
    seed: int = 0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # These choose what is reported with each token's logprob. They change no token.
    logprobs_mode: str = "raw_logprobs"  # as in `RequestSettings`
    reports_ranks: bool = False
    reports_mask: bool = False
    logprob_token_ids: tuple[int, ...] = ()  # if any, these replace the likeliest alternatives

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


@dataclass(frozen=True, slots=True)
class Repetition:
    """A pattern of `min_size` to `max_size` tokens that comes `count` times in a row."""

    min_size: int
    max_size: int
    count: int


@dataclass(frozen=True, slots=True)
class Stops:
    """What ends an answer. Its ids and usage include the stop, and its text does if `in_text`."""

    max_tokens: int  # 0 only computes the prompt
    min_tokens: int = 0  # before this, stop tokens are never sampled and other stops are ignored
    token_ids: frozenset[int] = frozenset()  # EOS is one of these, unless it is ignored
    token_sequences: tuple[tuple[int, ...], ...] = ()
    strings: tuple[str, ...] = ()
    in_text: bool = False
    repetition: Repetition | None = None  # cuts the answer short, as `max_tokens` does


@dataclass(frozen=True, slots=True)
class Bans:
    """Tokens and token sequences that an answer may not contain."""

    allowed_ids: tuple[int, ...] = ()  # if there are any, only these tokens may be sampled
    runs: tuple[tuple[int, ...], ...] = ()  # token sequences that an answer may not complete


@dataclass(frozen=True, slots=True)
class Beams:
    """The settings of a beam search, which ranks raw logprobs: no grammar, penalty or bias."""

    width: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Limits reasoning to `tokens` tokens, after which the answer must go on with `closing`."""

    tokens: int
    opener: str  # the text that starts the reasoning; empty if the prompt has started it
    closers: tuple[int | str, ...]  # each ends the reasoning: a token id, or else a text
    closing: tuple[int, ...]  # token ids


@dataclass(frozen=True, slots=True)
class Adapter:
    """The LoRA adapter that a request uses."""

    name: str
    digest: bytes  # of the adapter's config and weights, and of any tokenizer of its own
    path: str  # a folder that every worker can read
    own_tokenizer: bool = False  # whether its folder's tokenizer replaces the base model's


@dataclass(frozen=True, slots=True)
class Media:
    """An image or other medium that shapes the prompt's tokens `offset : offset + length`."""

    digest: bytes
    offset: int
    length: int
    data: bytes = b""
    grid: tuple[int, int] = (0, 0)  # the rows and columns into which the model divides the image
    rotary_shift: int = 0  # under M-RoPE, this is added to the position of every later token
    two_way: bool = False  # whether its tokens attend to each other, and so need to be in one step


@dataclass(frozen=True, slots=True)
class Progress:
    """What the router has received of one answer."""

    token_ids: tuple[int, ...] = ()
    finished: bool = False


@dataclass(frozen=True, slots=True)
class Tenant:
    """Whose share of the service a request uses. Only the salt decides whose cache it sees."""

    id: str = ""  # safe to log; empty on a server without keys
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt, with everything that decides its answers and how they are scheduled."""

    id: str  # made by the router, and unique
    prompt: Sequence[int]
    stops: Stops
    sampling: Sampling = field(default_factory=Sampling)
    beams: Beams | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    # A request with prompt logprobs needs every position's logits, so it reuses no cached prefix.
    prompt_logprobs: bool = False
    prompt_alternatives: int | None = None  # by default as many as `logprobs`
    bans: Bans | None = None  # not with beams
    grammar: str | None = None  # in any form that llguidance's matcher takes
    salt: str = ""
    tenant: Tenant = Tenant()
    priority: int = 0  # among its tenant's requests, the lowest goes first
    adapter: Adapter | None = None
    media: tuple[Media, ...] = ()  # in order of offset
    speculative: bool = True
    prediction: tuple[int, ...] = ()
    stable_tokens: tuple[int, ...] = ()  # lengths of the prefixes that later turns will start with
    shown_ids: frozenset[int] = frozenset()  # special tokens that stay in the text
    thinking: ThinkingBudget | None = None  # not with beams
    fetch: Fetch | None = None
    # The worker only computes the prompt, and keeps its blocks for the worker that will fetch them.
    prefill_only: bool = False
    client_id: str = ""  # the id in the reply, by which an operator can abort the request
    resume: tuple[Progress, ...] = ()
    """After a failover, one for each answer. The worker sends only what follows, text included."""

    @property
    def n(self) -> int:
        """How many answers come back."""
        return len(self.sampling.temperatures)

    @property
    def num_sequences(self) -> int:
        """How many sequences may run at once."""
        return self.beams.width if self.beams else self.n

    def for_prefill(self) -> "Request":
        """Return a request that only computes this one's prompt, for another worker to fetch."""
        return Request(
            self.id,
            self.prompt,
            Stops(0),
            salt=self.salt,
            tenant=self.tenant,
            priority=self.priority,
            adapter=self.adapter,
            media=self.media,
            stable_tokens=self.stable_tokens,
            fetch=self.fetch,
            prefill_only=True,
        )
