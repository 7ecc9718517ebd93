"""The reference for recurrent layers. It follows `kernels/recurrent.py` one token at a time."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..recurrent import (
    LENGTH_EPS,
    Coefficients,
    Recurrence,
    RecurrentInputs,
    RecurrentKernels,
    RecurrentMetadata,
    RecurrentState,
)


class ReferenceRecurrent(RecurrentKernels):
    """The recurrent operations of `ReferenceKernels`."""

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
        tokens = pairwise(metadata.starts.tolist())
        replays = pairwise(metadata.replay_starts.tolist())
        for seq, (fed, replayed) in enumerate(zip(tokens, replays, strict=True)):
            if fed[0] == fed[1]:
                continue
            current = _SequenceState(shape, weights, state.slots, int(metadata.sources[seq]))
            for at in range(*replayed):
                current.advance(state.log[int(metadata.replays[at])])
            for token in range(*fed):
                row = current.prepare(inputs, token)
                if metadata.logs[token] >= 0:
                    state.log[int(metadata.logs[token])] = row
                out[token] = current.advance(row)
                current.save(int(metadata.saves[token]))

    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, gate_first: bool
    ) -> None:
        before, after = (F.silu(gates), 1) if gate_first else (1, F.silu(gates))
        normed = F.rms_norm((x * before).unflatten(1, (-1, size)), (size,), eps=eps)
        x.copy_(normed.flatten(1) * weight * after)


class _SequenceState:
    """A working copy of one sequence's state, loaded from the slot `source`."""

    def __init__(
        self, shape: Recurrence, weights: Coefficients, slots: Tensor, source: int
    ) -> None:
        self._shape = shape
        self._weights = weights
        self._slots = slots
        self._values = slots[source].clone() if source >= 0 else torch.zeros(shape.state_values)
        matrices, recent = self._values.tensor_split([shape.matrix_values])
        self._matrices = matrices.view(shape.heads, shape.key_size, shape.value_size)
        self._recent = recent[: (shape.taps - 1) * shape.channels].view(-1, shape.channels)

    def save(self, slot: int) -> None:
        if slot >= 0:
            self._slots[slot] = self._values

    def prepare(self, inputs: RecurrentInputs, token: int) -> Tensor:
        """Convolve the token and compute its decays and gains. Return them as a row of the log."""
        shape = self._shape
        weights = self._weights
        channels = inputs.channels[token]
        window = torch.cat([self._recent, channels[None]])
        convolved = (window * weights.filters).sum(0) + weights.filter_bias
        if shape.heads:
            convolved = F.silu(convolved)
        gains = steps = F.softplus(inputs.steps[token] + weights.step_bias)
        if inputs.strengths is not None:
            gains = inputs.strengths[token].sigmoid()
        row = torch.zeros(shape.log_values)
        factors = [(steps * weights.rates).exp(), gains]
        row[: shape.channels + 2 * shape.heads] = torch.cat([convolved, *factors])
        row[shape.prepared_values :][: shape.channels] = channels
        return row

    def advance(self, row: Tensor) -> Tensor:
        """Update the state with a row of the log, and return the token's output y."""
        shape = self._shape
        matrices = self._matrices
        channels = row[None, shape.prepared_values :][:, : shape.channels]
        self._recent.copy_(torch.cat([self._recent, channels])[1:])
        if not shape.heads:
            return row[: shape.channels]

        at_q, at_k, at_v = shape.offsets
        q, k = (
            row[at : at + shape.groups * shape.key_size]
            .view(shape.groups, -1, 1)
            .repeat_interleave(shape.heads // shape.groups, 0)
            for at in (at_q, at_k)
        )
        v = row[at_v : at_v + shape.heads * shape.value_size].view(shape.heads, -1)
        decays, gains = row[shape.channels :][: 2 * shape.heads].view(2, -1, 1)
        matrices *= decays[:, None]
        if shape.rule == "delta":
            q, k = (x * (x.square().sum(1, keepdim=True) + LENGTH_EPS).rsqrt() for x in (q, k))
            q = q * shape.key_size**-0.5
            v = v - (k * matrices).sum(1)
        matrices += k * (gains * v)[:, None]
        y = (q * matrices).sum(1)
        if self._weights.skips is not None:
            y += self._weights.skips[:, None] * v
        return y.flatten()
