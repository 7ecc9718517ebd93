"""The rules of `kernels/recurrent.py`, one token at a time."""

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
        tokens, replays = (
            pairwise(recurrent_metadata.starts.tolist()),
            pairwise(recurrent_metadata.replay_starts.tolist()),
        )
        for span, (fed, replayed) in enumerate(zip(tokens, replays, strict=True)):
            if fed[0] == fed[1]:
                continue
            state = _State(shape, weights, memory.slots, int(recurrent_metadata.sources[span]))
            for at in range(*replayed):
                state.advance(memory.log[int(recurrent_metadata.replays[at])])
            for token in range(*fed):
                row = state.prepare(signals, token)
                if recurrent_metadata.logs[token] >= 0:
                    memory.log[int(recurrent_metadata.logs[token])] = row
                out[token] = state.advance(row)
                state.save(int(recurrent_metadata.saves[token]))

    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, gate_first: bool
    ) -> None:
        before, after = (F.silu(gates), 1) if gate_first else (1, F.silu(gates))
        normed = F.rms_norm((x * before).unflatten(1, (-1, size)), (size,), eps=eps)
        x.copy_(normed.flatten(1) * weight * after)


class _State:
    def __init__(
        self, shape: Recurrence, weights: Coefficients, slots: Tensor, source: int
    ) -> None:
        self._shape, self._weights, self._slots = shape, weights, slots
        self._values = slots[source].clone() if source >= 0 else torch.zeros(shape.state_values)
        matrices, recent = self._values.tensor_split([shape.matrix_values])
        self._matrices = matrices.view(shape.heads, shape.key_size, shape.value_size)
        self._recent = recent[: (shape.taps - 1) * shape.channels].view(-1, shape.channels)

    def save(self, slot: int) -> None:
        if slot >= 0:
            self._slots[slot] = self._values

    def prepare(self, signals: RecurrentInputs, token: int) -> Tensor:
        """The token as a row of the log."""
        shape, weights, channels = self._shape, self._weights, signals.channels[token]
        window = torch.cat([self._recent, channels[None]])
        convolved = F.silu((window * weights.filters).sum(0) + weights.filter_bias)
        gains = steps = F.softplus(signals.steps[token] + weights.step_bias)
        if signals.strengths is not None:
            gains = signals.strengths[token].sigmoid()
        row = torch.zeros(shape.log_values)
        factors = [(steps * weights.rates).exp(), gains]
        row[: shape.channels + 2 * shape.heads] = torch.cat([convolved, *factors])
        row[shape.prepared_values :][: shape.channels] = channels
        return row

    def advance(self, row: Tensor) -> Tensor:
        shape, matrices = self._shape, self._matrices
        at_q, at_k, at_v = shape.offsets
        q, k = (
            row[at : at + shape.groups * shape.key_size]
            .view(shape.groups, -1, 1)
            .repeat_interleave(shape.heads // shape.groups, 0)
            for at in (at_q, at_k)
        )
        v = row[at_v : at_v + shape.heads * shape.value_size].view(shape.heads, -1)
        decays, gains = row[shape.channels :][: 2 * shape.heads].view(2, -1, 1)
        channels = row[None, shape.prepared_values :][:, : shape.channels]
        self._recent.copy_(torch.cat([self._recent, channels])[1:])

        matrices *= decays[:, None]
        if shape.rule == "delta":
            q, k = (x * (x.square().sum(1, keepdim=True) + LENGTH_EPS).rsqrt() for x in (q, k))
            q, v = q * shape.key_size**-0.5, v - (k * matrices).sum(1)
        matrices += k * (gains * v)[:, None]
        y = (q * matrices).sum(1)
        if self._weights.skips is not None:
            y += self._weights.skips[:, None] * v
        return y.flatten()
