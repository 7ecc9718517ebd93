"""Recurrent layers: the gated delta net and Mamba2. The data, and the rules for every back end.

A token's *channels* pass through a causal depthwise convolution and SiLU, and are then a query q
and a key k for each group of heads, and a value v for each head. A head keeps a matrix S of
`[key size, value size]`. With the token's step d = softplus(steps + step bias):

    both:    S = S * exp(d * rate)
    delta:   q and k get length 1, and q is divided by sqrt(key size)
             S += k (sigmoid(strength) * (v - k S))        y = q S
    mamba2:  S += k (d * v)                                y = q S + skip * v

This runs token by token in float32, so no bit depends on how a sequence is cut or batched.

A sequence's *state* in a layer is its matrices and the channels of its last few tokens. It lies in
a *slot*. A span starts from any slot and saves to any slot after any token, so neither a fork, a
cache hit nor a snapshot needs a copy or a cut in the step.

Drafts save no state. Each leaves a row in the *log*, and the sequence's next span first *replays*
the rows of those that were accepted. A replayed token changes the state exactly as a fed one does.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

LENGTH_EPS = 1e-6  # under the root of a query's or a key's length
MAX_KEY_SIZE = 512

Rule = Literal["delta", "mamba2"]


@dataclass(frozen=True)
class Recurrence:
    """The shape of a recurrent layer. Neighbouring heads form a group."""

    rule: Rule
    groups: int
    heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.key_size + self.heads * self.value_size

    @property
    def offsets(self) -> tuple[int, int, int]:
        """Where the queries, the keys and the values begin among the channels."""
        keys, values = self.groups * self.key_size, self.heads * self.value_size
        return (0, keys, 2 * keys) if self.rule == "delta" else (values + keys, values, 0)

    @property
    def matrix_values(self) -> int:
        return self.heads * self.key_size * self.value_size

    @property
    def state_values(self) -> int:
        """Of a slot: the matrices, in the back end's order, and then `taps - 1` tokens."""
        return _whole_lines(self.matrix_values + (self.taps - 1) * self.channels)

    @property
    def prepared_values(self) -> int:
        """Of a token after the convolution: its channels, and two factors for each head."""
        return _whole_lines(self.channels + 2 * self.heads)

    @property
    def log_values(self) -> int:
        """Of a row of the log: the prepared token, and then its channels as they came."""
        return _whole_lines(self.prepared_values + self.channels)


@dataclass(frozen=True)
class RecurrentMetadata:
    """What the spans of a step do with slots and the log. It is the same in every layer.

    A span loads its source, replays its rows and feeds its tokens. A padding span has neither,
    and a padding token follows the last span and has -1 everywhere.

    Spans run in any order. Several may read one slot or row. A span may save to its own source,
    but not to a slot that another span reads or saves to. No row is both replayed and logged to.
    """

    starts: Tensor  # [spans + 1] first token of each span
    sources: Tensor  # [spans] the slot to start from, or -1 at the start of a sequence
    saves: Tensor  # [tokens] the slot that gets the state after this token, or -1
    logs: Tensor  # [tokens] the row of the log that gets this token, or -1
    replay_starts: Tensor  # [spans + 1] cuts `replays`, which may be longer than it needs
    replays: Tensor  # rows of the log, oldest first


@dataclass(frozen=True)
class RecurrentState:
    """One layer's, in float32. What was never written may be anything. Rows may be strided."""

    slots: Tensor  # [slots, state values]
    log: Tensor  # [rows, log values]


@dataclass(frozen=True)
class Coefficients:
    """A layer's small weights, in float32."""

    filters: Tensor  # [taps, channels], for the oldest token first
    filter_bias: Tensor  # [channels]
    step_bias: Tensor  # [heads]
    rates: Tensor  # [heads], negative
    skips: Tensor | None  # [heads], for mamba2


@dataclass(frozen=True)
class RecurrentInputs:
    """What a layer's input projection made of each token: column slices of one tensor."""

    channels: Tensor  # [tokens, channels]
    steps: Tensor  # [tokens, heads]
    strengths: Tensor | None  # [tokens, heads], for delta


class RecurrentKernels(ABC):
    @abstractmethod
    def recur(
        self,
        signals: RecurrentInputs,
        shape: Recurrence,
        weights: Coefficients,
        memory: RecurrentState,
        recurrent_metadata: RecurrentMetadata,
        prepared: Tensor,
        out: Tensor,
    ) -> None:
        """Write each token's y to `out`, `[tokens, heads x value size]`. Padding gets any value.

        `prepared` is float32 scratch, `[tokens, prepared values]`.
        """

    @abstractmethod
    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, gate_first: bool
    ) -> None:
        """In place: norm(x * silu(gates)) * weight, or else norm(x) * weight * silu(gates).

        Each run of `size` columns has its own RMS. `weight` is float32, and as wide as `x`.
        """


def _whole_lines(values: int) -> int:
    """So that every row starts a cache line."""
    return -(-values // 16) * 16
