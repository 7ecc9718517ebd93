"""From logits to tokens and logprobs on the host, with one copy from the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Kernels
from ...kernels.sampling import Logprobs, SamplerOutput, Strategy
from ..common.protocol.outputs import TokenLogprobs
from ..engine.step import Constraints, SamplerParams, Step, StepResult, SuppressedTokens
from .sampling_inputs import SamplingInputs
from .staging import Download, Staging
from .suppression import Suppression


class Sampled(NamedTuple):
    """The outputs of one `Sampler.launch`, on their way to the host."""

    outputs: Download
    starts: np.ndarray  # each draw's first row of logits, and then their number
    params: list[SamplerParams]
    alternatives: int  # the room for each row in the outputs; 0 if no draw asks for logprobs

    def read(self, decodes: int) -> StepResult:
        self.outputs.wait()
        flat = self.outputs["tokens"][: self.starts[-1]].tolist()
        if len(flat) == decodes and not self.alternatives:
            return StepResult([], {}, [], flat)
        starts = self.starts[:-1]
        ends = (starts + self.outputs["counts"][: len(starts)]).tolist()
        cuts = list(map(slice, starts.tolist(), ends))
        logprobs = {
            row: _read_logprobs(self.outputs, self.alternatives, cuts[row], params.logprobs)
            for row, params in enumerate(self.params if self.alternatives else ())
            if params.logprobs >= 0
        }
        return StepResult([flat[cut] for cut in cuts[decodes:]], logprobs, [], flat[:decodes])


class Sampler:
    def __init__(self, kernels: Kernels, rows: int, draws: int, vocabulary: int) -> None:
        self.strategy = Strategy.TARGET_MATCH
        self.window = 0
        self._kernels, self._rows, self._draws = kernels, rows, draws
        self._inputs = SamplingInputs(rows, draws, vocabulary, kernels.device)
        self._suppression: Suppression | None = None
        self._allocate(alternatives=1)

    def suppress(self, tokens: SuppressedTokens) -> None:
        """Never sample these, and so never accept them as drafts."""
        if tokens.always or tokens.at_start:
            self._suppression = Suppression(tokens, self._kernels.device)

    def launch(self, logits: Tensor, step: Step, constraints: Constraints) -> Sampled:
        """Queue the sampling and the copy of its outputs, without waiting."""
        if not (total := logits.shape[0]):
            return Sampled(self._outputs.download("tokens", 0), np.zeros(1, np.int32), [], 0)
        starts = self._inputs.fill(step, constraints)
        params, asked = self._inputs.params, self._inputs.most_logprobs
        rows = len(params)
        tensors, counts = self._inputs.tensors(rows, total)
        if asked > self._alternatives:
            self._allocate(asked)
        out = self._outputs.device
        verdicts = SamplerOutput(out["tokens"][:total], out["counts"][:rows], out["reasons"][:rows])
        if self._suppression is None:
            self._kernels.sample(logits, tensors, self.strategy, self.window, verdicts)
        else:
            with self._suppression.applied(logits, tensors, restore=asked >= 0):
                self._kernels.sample(logits, tensors, self.strategy, self.window, verdicts)
        if asked < 0:
            return Sampled(self._outputs.download("tokens", total), starts, params, 0)
        outputs = self._launch_logprobs(logits, verdicts.tokens, counts)
        return Sampled(outputs, starts, params, self._alternatives)

    def carry(self, draws: Tensor) -> None:
        """Replace numbers of the last launch's draws with their tokens, on the device."""
        tokens = self._outputs.device["tokens"].index_select(0, draws)
        torch.clamp(tokens, min=0, out=draws)  # a draw that allowed no token left -1

    def score(self, logits: Tensor, targets: Sequence[int], count: int) -> list[TokenLogprobs]:
        if count > self._alternatives:
            self._allocate(count)
        asked = torch.from_numpy(np.array([targets, [count] * len(targets)], np.int32))
        outputs = self._launch_logprobs(logits, *asked.to(self._kernels.device))
        outputs.wait()
        return _read_logprobs(outputs, self._alternatives, slice(len(targets)), count)

    def _allocate(self, alternatives: int) -> None:
        self._alternatives = alternatives
        fields = {
            "counts": (torch.int32, self._rows),
            "reasons": (torch.int32, self._rows),
            "tokens": (torch.int32, self._draws),
            "chosen": (torch.float32, self._draws),
            "top_tokens": (torch.int32, self._draws * alternatives),
            "top_values": (torch.float32, self._draws * alternatives),
        }
        self._outputs = Staging(fields, self._kernels.device)

    def _launch_logprobs(self, logits: Tensor, tokens: Tensor, counts: Tensor) -> Download:
        out, rows = self._outputs.device, len(logits)
        top = (out[name].view(self._draws, -1)[:rows] for name in ("top_tokens", "top_values"))
        self._kernels.logprobs(logits, tokens, counts, Logprobs(out["chosen"][:rows], *top))
        return self._outputs.download("top_values", rows * self._alternatives)


def _read_logprobs(outputs: Download, room: int, rows: slice, count: int) -> list[TokenLogprobs]:
    ids, values = (
        outputs[name].reshape(-1, room)[rows, :count].tolist()
        for name in ("top_tokens", "top_values")
    )
    return [
        TokenLogprobs(chosen, tuple(zip(*top, strict=True)))
        for chosen, *top in zip(outputs["chosen"][rows].tolist(), ids, values, strict=True)
    ]
