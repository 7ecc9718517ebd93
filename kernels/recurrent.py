"""Recurrent layers: the data and the rules of the gated delta net and Mamba2, for all back ends.

A token's *channels* pass through a causal depthwise convolution and SiLU, and are then a query q
and a key k for each group of heads, and a value v for each head. A head keeps a matrix S of
`[key size, value size]`. With the token's step d = softplus(steps + step bias):

    both:    S = S * exp(d * rate)
    delta:   q and k get length 1, and q is divided by sqrt(key size)
             S += k (sigmoid(strength) * (v - k S))        y = q S
    mamba2:  S += k (d * v)                                y = q S + skip * v

LFM2's rule, `convolution`, has no heads and no SiLU: y is the convolved channels.

This runs token by token in float32, so no bit depends on how a sequence is cut or batched.

A sequence's *state* in a layer is its matrices and the channels of its last few tokens. It is kept
in a *slot*. A query chunk can start from any slot and save to any slot after any token, so a fork,
a cache hit or a snapshot needs neither a copy nor a split of the step.

A draft token saves no state, since it may be rejected. It leaves a row in the *log* instead, and
the sequence's next chunk first *replays* the rows of the drafts that were accepted. A replayed
token changes the state exactly as a new token does.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

LENGTH_EPS = 1e-6  # added to a query's or a key's squared length before the square root
MAX_KEY_SIZE = 512

Rule = Literal["delta", "mamba2", "convolution"]


@dataclass(frozen=True)
class Recurrence:
    """The shape of a recurrent layer. Neighbouring heads form a group."""

    rule: Rule
    groups: int
    heads: int
    key_size: int
    value_size: int
    taps: int  # the convolution's kernel size

    @classmethod
    def convolution(cls, channels: int, taps: int) -> "Recurrence":
        """Return the shape of a layer that only convolves."""
        return cls("convolution", 0, 0, 0, channels, taps)

    @property
    def channels(self) -> int:
        if self.rule == "convolution":
            return self.value_size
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
        """The floats in a slot: the matrices, in the back end's order, then `taps - 1` tokens."""
        return _whole_lines(self.matrix_values + (self.taps - 1) * self.channels)

    @property
    def prepared_values(self) -> int:
        """The floats in a convolved token: its channels, then each head's decay and gain."""
        return _whole_lines(self.channels + 2 * self.heads)

    @property
    def log_values(self) -> int:
        """The floats in a row of the log: the prepared token, then its unconvolved channels."""
        return _whole_lines(self.prepared_values + self.channels)


@dataclass(frozen=True)
class RecurrentMetadata:
    """What each sequence of a step does with the slots and the log, in every layer alike.

    A sequence loads its source slot, replays its rows of the log, and then runs its new tokens. A
    padding sequence has no rows and no tokens. Padding tokens come last and have -1 everywhere.

    Sequences run in any order, and several may read one slot or row. A sequence may save to its own
    source, but not to a slot that another reads or saves to, and not to one slot twice. No row is
    both replayed and written in one step.
    """

    starts: Tensor  # [sequences + 1] the first token of each query chunk
    sources: Tensor  # [sequences] the slot to start from, or -1 at the start of a sequence
    saves: Tensor  # [tokens] the slot that gets the state after this token, or -1
    logs: Tensor  # [tokens] the row of the log that gets this token, or -1
    replay_starts: Tensor  # [sequences + 1] offsets into `replays`, which may have an unused tail
    replays: Tensor  # rows of the log, oldest first
    # The same values on the host. A recorded pass has none, since it is replayed for other steps.
    host: "RecurrentMetadata | None" = None


@dataclass(frozen=True)
class RecurrentState:
    """One layer's slots and log, in float32. Rows may be strided, and are undefined until set."""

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
    """The outputs of a layer's input projection, as column slices of one tensor."""

    channels: Tensor  # [tokens, channels]
    steps: Tensor  # [tokens, heads]
    strengths: Tensor | None  # [tokens, heads], for delta


class RecurrentKernels(ABC):
    """The part of the `Kernels` interface that runs recurrent layers."""

    @abstractmethod
    def recur(
        self,
        inputs: RecurrentInputs,
        shape: Recurrence,
        weights: Coefficients,
        state: RecurrentState,
        metadata: RecurrentMetadata,
        prepared: Tensor,
        out: Tensor,
    ) -> None:
        """Write each token's y to `out`, `[tokens, heads x value size]`. Padding gets any value.

        `prepared` is float32 scratch, `[tokens, prepared values]`. With the rule `convolution`,
        `out` is `[tokens, channels]`, and only the channels and the filters are read.
        """

    @abstractmethod
    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, gate_first: bool
    ) -> None:
        """In place: norm(x * silu(gates)) * weight, or else norm(x) * weight * silu(gates).

        Each run of `size` columns has its own RMS. `weight` is float32, and as wide as `x`.
        """


def _whole_lines(values: int) -> int:
    """Round a number of floats up to whole cache lines, so that every row starts one."""
    return -(-values // 16) * 16
