"""Sampling and draft verification: the data, and the rules that every back end follows.

A sequence has one *logits row*, in float32, for each of its drafts and one more. Its logits row j
picks the token at `positions[seq] + j`, as if the j drafts before it were accepted.

A token's score starts as its logit (NaN counts as -inf, and nothing exceeds `MAX_SCORE`). Then:

1. The repetition penalty divides the positive and multiplies the negative scores of all tokens in
   the history. The frequency and presence penalties count only what follows the prompt.
2. The logit bias is added.
3. Tokens outside the mask get -inf, as do stop tokens at a position below `min_lengths[seq]`.
4. At temperature 0 the best score wins. Otherwise z = (score - best score) / temperature.
5. Top-k keeps a token if fewer than k score higher. Top-p keeps it if, among those, the tokens
   that score higher hold less than p of the mass. Min-p keeps it if exp(z) >= min_p. So equal
   scores stay or go together, and the best always stays.
6. The kept token with the highest z + noise wins (Gumbel-max). The lowest id wins any tie.

The noise is a pure function of key, position and token. In wrapping unsigned arithmetic:

    k = mix64(keys[seq] + position * 0x9E3779B97F4A7C15)      mix64: SplitMix64's finaliser
    h = mix32(mix32(token ^ low32(k)) + high32(k))            mix32: MurmurHash3's finaliser
    v = min((float32(h) + 0.5) * 2**-32, 1 - 2**-24)
    noise = -log(-log1p(-v))

Verification takes a sequence's logits rows in order, and emits each draft that it accepts. At the
first rejected draft, or at the last row, it emits that row's own winner and ends. It also ends
after emitting a stop token or reaching `max_lengths[seq]`. A row with no score above -inf emits
nothing and ends it too.
"""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

MAX_SCORE = 1e30


class Strategy(IntEnum):
    """The rule by which drafts are accepted. It holds for a whole step."""

    TARGET_MATCH = 0
    """Accept a draft that equals its logits row's winner. Lossless."""
    GREEDY = 1
    """As `TARGET_MATCH`, with every temperature taken as 0."""
    NUCLEUS = 2
    """Accept a draft that step 5 keeps; at temperature 0, one that equals the winner.

    With a window w > 0, also accept a draft that is its row's second choice, if w more drafts
    follow and each is its own row's first choice. Choices rank by score (above -inf), then by id.
    """
    REJECT_ALL = 3
    """Reject every draft. This is for warm-up and benchmarks."""
    ACCEPT_ALL = 4
    """Accept every draft, past stop tokens but not past the length limit. For the same uses."""


class Mode(IntEnum):
    """Whether one sequence's drafts are verified by the strategy or rejected outright."""

    VERIFY = 0
    REFUSE = 1
    """Reject every draft, whatever the strategy."""


@dataclass(frozen=True)
class SamplingMetadata:
    """The sampling parameters of a step, as contiguous tensors that are int32 unless noted.

    Ragged data comes in pairs: `x_starts` is `[sequences + 1]`, and sequence i owns
    `x[x_starts[i]:x_starts[i + 1]]`. The native kernels declare these fields in the same order.
    """

    starts: Tensor  # offsets into the logits rows; an unfinished prefill has none and emits nothing
    drafts: Tensor  # [logits rows] the draft that each row verifies; -1 for a sequence's last
    modes: Tensor  # [sequences]
    positions: Tensor  # [sequences] the sequence's length before this step's drafts
    keys: Tensor  # [sequences] int64, made from the seed and the sample index
    temperatures: Tensor  # [sequences] float32
    top_ks: Tensor  # [sequences]; 0 keeps all
    top_ps: Tensor  # [sequences] float32; 1 keeps all
    min_ps: Tensor  # [sequences] float32
    repetition_penalties: Tensor  # [sequences] float32
    frequency_penalties: Tensor  # [sequences] float32
    presence_penalties: Tensor  # [sequences] float32
    prompt_lengths: Tensor  # [sequences]
    min_lengths: Tensor  # [sequences], prompt included
    max_lengths: Tensor  # [sequences], prompt included
    stop_starts: Tensor
    stops: Tensor
    bias_starts: Tensor
    bias_tokens: Tensor  # distinct within a sequence
    biases: Tensor  # float32
    history_starts: Tensor
    history: Tensor  # prompt and output without the drafts; empty if no penalty applies
    mask_rows: Tensor  # [logits rows] which row of `masks` applies, or -1
    masks: Tensor  # [n, ceil(vocabulary / 32)]; bit t % 32 of word t // 32 allows token t


@dataclass(frozen=True)
class SamplerOutput:
    """The tensors to which `Kernels.sample` writes."""

    tokens: Tensor  # [logits rows] the token that each row emitted, or -1
    counts: Tensor  # [sequences] tokens emitted


@dataclass(frozen=True)
class Logprobs:
    """The tensors to which `Kernels.logprobs` writes, with one row for each logits row."""

    chosen: Tensor  # [rows] float32
    top_tokens: Tensor  # [rows, k] best first; k is at most the vocabulary's size
    top_values: Tensor  # [rows, k] float32
