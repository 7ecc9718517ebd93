"""From logits to tokens and logprobs on the host, with one copy from the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...kernels.draws import Logprobs, Strategy, Verdicts
from ...kernels.interface import Kernels
from ..engine.step import Draw, Span
from ..protocol.outputs import TokenLogprobs
from .draws import DrawInputs
from .staging import Staging


class Sampler:
    def __init__(self, kernels: Kernels, rows: int, draws: int, vocabulary: int) -> None:
        self.strategy = Strategy.TARGET_MATCH
        self.window = 0
        self._kernels, self._rows, self._draws = kernels, rows, draws
        self._inputs = DrawInputs(rows, draws, vocabulary, kernels.device)
        self._allocate(alternatives=1)

    def launch(self, logits: Tensor, draws: Sequence[Draw], spans: Sequence[Span]) -> list[int]:
        """Queue the sampling, without waiting. Return each draw's first row, for `read`."""
        starts = self._inputs.fill(draws, spans)
        rows, total, alternatives = len(draws), starts[-1], self._inputs.most_logprobs
        tensors, counts = self._inputs.tensors(rows, total)
        if alternatives > self._alternatives:
            self._allocate(alternatives)
        out = self._outputs.device
        verdicts = Verdicts(out["tokens"][:total], out["counts"][:rows], out["reasons"][:rows])
        self._kernels.sample(logits, tensors, self.strategy, self.window, verdicts)
        if alternatives >= 0:
            self._launch_logprobs(logits, verdicts.tokens, counts)
        return starts

    def read(
        self, draws: Sequence[Draw], starts: list[int]
    ) -> tuple[list[list[int]], dict[int, list[TokenLogprobs]]]:
        """Wait for the last `launch`, and return its tokens and logprobs."""
        rows, total, alternatives = len(draws), starts[-1], self._inputs.most_logprobs
        if alternatives >= 0:
            self._download_logprobs(total)
        else:
            self._outputs.download("tokens", total)
        flat = self._outputs.host["tokens"][:total].tolist()
        emitted = self._outputs.host["counts"][:rows].tolist()
        tokens = [flat[start : start + n] for start, n in zip(starts, emitted, strict=False)]
        if alternatives < 0:
            return tokens, {}
        return tokens, {
            row: self._read_logprobs(start, start + emitted[row], draws[row].params.logprobs)
            for row, start in enumerate(starts[:-1])
            if draws[row].params.logprobs >= 0
        }

    def score(self, logits: Tensor, targets: Sequence[int], count: int) -> list[TokenLogprobs]:
        if count > self._alternatives:
            self._allocate(count)
        asked = torch.from_numpy(np.array([targets, [count] * len(targets)], np.int32))
        self._launch_logprobs(logits, *asked.to(self._kernels.device))
        self._download_logprobs(len(logits))
        return self._read_logprobs(0, len(targets), count)

    def wait(self) -> None:
        """Block until the device has finished a step that samples nothing."""
        self._outputs.download("counts", 0)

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

    def _launch_logprobs(self, logits: Tensor, tokens: Tensor, counts: Tensor) -> None:
        out, rows = self._outputs.device, len(logits)
        top = (out[name].view(self._draws, -1)[:rows] for name in ("top_tokens", "top_values"))
        self._kernels.logprobs(logits, tokens, counts, Logprobs(out["chosen"][:rows], *top))

    def _download_logprobs(self, rows: int) -> None:
        self._outputs.download("top_values", rows * self._alternatives)

    def _read_logprobs(self, start: int, end: int, count: int) -> list[TokenLogprobs]:
        host = self._outputs.host
        ids, values = (
            host[name].reshape(self._draws, -1)[start:end, :count].tolist()
            for name in ("top_tokens", "top_values")
        )
        return [
            TokenLogprobs(chosen, tuple(zip(*top, strict=True)))
            for chosen, *top in zip(host["chosen"][start:end].tolist(), ids, values, strict=True)
        ]
