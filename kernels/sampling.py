"""Sampling and draft verification: the data, and the rules that every back end follows.

A *row* is one sequence. It has one *draw*, a row of float32 logits, for each of its drafts and one
more. Draw j picks the token at `positions[row] + j`, as if the j drafts before it were accepted.

A draw's score starts as its logit (NaN counts as -inf, and nothing exceeds `MAX_SCORE`). Then:

1. The repetition penalty divides the positive and multiplies the negative scores of all tokens in
   the history. The frequency and presence penalties count only what follows the prompt.
2. The logit bias is added.
3. Tokens outside the mask get -inf, as do stop tokens at a position below `min_lengths[row]`.
4. At temperature 0 the best score wins. Otherwise z = (score - best score) / temperature.
5. Top-k keeps a token if fewer than k score higher. Top-p keeps it if, among those, the tokens
   that score higher hold less than p of the mass. Min-p keeps it if exp(z) >= min_p. So equal
   scores stay or go together, and the best always stays.
6. The kept token with the highest z + noise wins (Gumbel-max). The lowest id wins any tie.

Noise has no state. With wrapping unsigned arithmetic:

    k = mix64(keys[row] + position * 0x9E3779B97F4A7C15)      mix64: SplitMix64's finaliser
    h = mix32(mix32(token ^ low32(k)) + high32(k))            mix32: MurmurHash3's finaliser
    v = min((float32(h) + 0.5) * 2**-32, 1 - 2**-24)
    noise = -log(-log1p(-v))

Verification walks a row's draws in order. An accepted draft is emitted and the walk goes on. At a
rejected draft, and at the last draw, the draw's own winner is emitted and the walk ends. It also
ends after emitting a stop token or reaching `max_lengths[row]`; a stop token wins if both hold.
A draw with no score above -inf emits nothing and ends the row with `Reason.NO_TOKEN`.
"""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

MAX_SCORE = 1e30


class Strategy(IntEnum):
    TARGET_MATCH = 0
    """Accept a draft that equals the draw's winner. Lossless."""
    GREEDY = 1
    """The same with every temperature taken as 0."""
    NUCLEUS = 2
    """Accept a draft that step 5 keeps; at temperature 0, one that equals the winner.

    With a window w > 0, also accept a draft that is its draw's second choice, if w more drafts
    follow and each is its own draw's first choice. Choices rank by score (above -inf), then by id.
    """
    REJECT_ALL = 3
    """For warm-up and benchmarks."""
    ACCEPT_ALL = 4
    """For warm-up and benchmarks. Stop tokens do not end a row; its length limit does."""


class Mode(IntEnum):
    SKIP = 0
    """A padded, stopped or paused row: it emits nothing."""
    VERIFY = 1
    REFUSE = 2
    """Reject every draft, whatever the strategy."""


class Reason(IntEnum):
    NONE = 0
    STOP = 1
    LENGTH = 2
    NO_TOKEN = 3


@dataclass(frozen=True)
class SamplingMetadata:
    """Contiguous tensors, int32 unless noted. `x_starts` is `[rows + 1]` and cuts `x` into rows."""

    starts: Tensor  # cuts the draws; an unfinished prefill has none and emits nothing
    drafts: Tensor  # [draws] the draft that each draw judges; -1 for a row's last
    modes: Tensor  # [rows]
    positions: Tensor  # [rows] the sequence's length before this step's drafts
    keys: Tensor  # [rows] int64, made from the seed and the sample index
    temperatures: Tensor  # [rows] float32
    top_ks: Tensor  # [rows]; 0 keeps all
    top_ps: Tensor  # [rows] float32; 1 keeps all
    min_ps: Tensor  # [rows] float32
    repetition_penalties: Tensor  # [rows] float32
    frequency_penalties: Tensor  # [rows] float32
    presence_penalties: Tensor  # [rows] float32
    prompt_lengths: Tensor  # [rows]
    min_lengths: Tensor  # [rows], prompt included
    max_lengths: Tensor  # [rows], prompt included
    stop_starts: Tensor
    stops: Tensor
    bias_starts: Tensor
    bias_tokens: Tensor  # distinct within a row
    biases: Tensor  # float32
    history_starts: Tensor
    history: Tensor  # prompt and output without the drafts; empty for a row with no penalty
    mask_rows: Tensor  # [draws] the draw's row of `masks`, or -1
    masks: Tensor  # [n, ceil(vocabulary / 32)]; bit t % 32 of word t // 32 allows token t


@dataclass(frozen=True)
class SamplerOutput:
    tokens: Tensor  # [draws] what each draw emitted, or -1
    counts: Tensor  # [rows] tokens emitted
    reasons: Tensor | None = None  # never written


@dataclass(frozen=True)
class Logprobs:
    chosen: Tensor  # [rows] float32
    top_tokens: Tensor  # [rows, k] best first; k is at most the vocabulary's size
    top_values: Tensor  # [rows, k] float32
