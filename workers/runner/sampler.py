"""Turns logits into tokens and logprobs on the host, with one copy from the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Kernels
from ...kernels.sampling import Logprobs, SamplerOutput, SamplingMetadata, Strategy
from ..common.protocol.outputs import TokenLogprobs
from ..engine.step import Constraints, SamplerParams, Step, StepResult, SuppressedTokens
from .logprob_details import LogprobDetails, ranks_of
from .sampling_inputs import SamplingInputs
from .staging import Download, Staging
from .suppression import Suppression


class PendingSamples(NamedTuple):
    """The outputs of one `Sampler.launch`, on their way to the host."""

    outputs: Download
    starts: np.ndarray  # each sequence's first row of logits, and then the number of rows
    params: list[SamplerParams]
    alternatives: int  # the width of the top logprobs in `outputs`; 0 if none were asked for
    details: LogprobDetails | None = None

    def read(self) -> StepResult:
        """Wait for the copy, and return the result without prompt logprobs."""
        self.outputs.wait()
        num_sequences = len(self.params)
        tokens = self.outputs["tokens"][: self.starts[-1]]
        counts = self.outputs["counts"][:num_sequences]
        one_token_each = len(tokens) == num_sequences == np.count_nonzero(counts)
        if one_token_each and not self.alternatives:
            return StepResult(tokens[:, None].tolist(), tokens.tobytes(), {}, [])

        starts = self.starts[:-1]
        ends = starts + counts
        rows = list(map(slice, starts.tolist(), ends.tolist()))
        logprobs = {}
        if self.alternatives:
            logprobs = {
                index: _read_logprobs(self.outputs, self.alternatives, rows[index], params.logprobs)
                for index, params in enumerate(self.params)
                if params.logprobs >= 0
            }
            if self.details:
                self.details.add_to(logprobs, rows, tokens)
        flat = tokens.tolist()
        last_tokens = np.where(counts, tokens[ends - 1], np.int32(-1))
        return StepResult([flat[each] for each in rows], last_tokens.tobytes(), logprobs, [])


class Sampler:
    """Launches the sampling and logprob kernels, and owns their input and output buffers."""

    def __init__(
        self, kernels: Kernels, max_sequences: int, max_logit_rows: int, vocabulary: int
    ) -> None:
        self.strategy = Strategy.TARGET_MATCH  # how drafts are verified
        self.window = 0  # the `verify_window` setting
        self.verified_drafts = False  # whether the last launch had any
        self.kernels = kernels
        self._max_sequences = max_sequences
        self._max_logit_rows = max_logit_rows
        self._inputs = SamplingInputs(max_sequences, max_logit_rows, vocabulary, kernels.device)
        self._suppression: Suppression | None = None
        self._processed: Tensor | None = None  # allocated when processed logits are first wanted
        self._allocate_outputs(alternatives=1)

    def suppress(self, tokens: SuppressedTokens) -> None:
        """Never sample these tokens, and so never accept them as drafts."""
        if tokens.always or tokens.at_start:
            self._suppression = Suppression(tokens, self.kernels.device)

    def launch(
        self,
        logits: Tensor,
        step: Step,
        constraints: Constraints,
        correct: Callable[[SamplingMetadata], None] | None = None,
    ) -> PendingSamples:
        """Queue the sampling and the copy of its outputs, without waiting.

        `correct` may change the kernel's inputs on the device, with what only the device knows.
        """
        logit_rows = logits.shape[0]
        self.verified_drafts = logit_rows > len(step.decodes) + len(step.sampling_requests)
        if not logit_rows:
            return PendingSamples(self._outputs.download("tokens", 0), np.zeros(1, np.int32), [], 0)
        starts = self._inputs.fill(step, constraints)
        params, max_logprobs = self._inputs.params, self._inputs.max_logprobs
        wants_logprobs = max_logprobs >= 0
        metadata, logprob_counts = self._inputs.tensors(len(params), logit_rows)
        if max_logprobs > self._alternatives:
            self._allocate_outputs(max_logprobs)
        buffers = self._outputs.device
        out = SamplerOutput(buffers["tokens"][:logit_rows], buffers["counts"][: len(params)])
        self._last = metadata, out
        if correct:
            correct(metadata)
        details = LogprobDetails.wanted(params, starts) if wants_logprobs else None
        if self._suppression is None:
            self._sample(logits, metadata, out, details)
        else:
            with self._suppression.applied(logits, metadata, restore=wants_logprobs):
                self._sample(logits, metadata, out, details)
        if not wants_logprobs:
            return PendingSamples(self._outputs.download("tokens", logit_rows), starts, params, 0)
        scores = details.choose_scores(logits, out.tokens) if details else logits
        outputs = self._launch_logprobs(scores, out.tokens, logprob_counts, details)
        return PendingSamples(outputs, starts, params, self._alternatives, details)

    def gather_last_tokens(self, indices: Tensor) -> None:
        """Replace indices into the last launch's tokens with those tokens, on the device."""
        tokens = self._outputs.device["tokens"].index_select(0, indices)
        torch.clamp(tokens, min=0, out=indices)  # a row that allowed no token holds -1

    def last_logit_rows(self) -> Any:
        """Return the row of logits from which each sequence took its last token, as `indexable`."""
        (metadata, out), view = self._last, self.kernels.indexable
        return view(metadata.starts)[:-1] + (view(out.counts) - 1).clip(min=0)

    def last_emitted(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return these sequences' last tokens and counts of accepted drafts, on the device."""
        metadata, out = self._last
        rows = torch.as_tensor(self.last_logit_rows())[indices]
        return out.tokens[rows].clamp_(min=0), rows - metadata.starts[indices]

    def score(self, logits: Tensor, targets: Sequence[int], count: int) -> list[TokenLogprobs]:
        """Return the logprob of each row's target token, with its `count` best alternatives."""
        if count > self._alternatives:
            self._allocate_outputs(count)
        on_host = torch.from_numpy(np.array([targets, [count] * len(targets)], np.int32))
        tokens, counts = on_host.to(self.kernels.device)
        outputs = self._launch_logprobs(logits, tokens, counts)
        outputs.wait()
        entries = _read_logprobs(outputs, self._alternatives, slice(len(targets)), count)
        ranks = ranks_of(logits, tokens).tolist()
        return [entry._replace(rank=rank) for entry, rank in zip(entries, ranks, strict=True)]

    def _sample(
        self,
        logits: Tensor,
        metadata: SamplingMetadata,
        out: SamplerOutput,
        details: LogprobDetails | None,
    ) -> None:
        self.kernels.sample(logits, metadata, self.strategy, self.window, out)
        if details and details.needs_processing:
            if self._processed is None:
                self._processed = logits.new_empty(self._max_logit_rows, logits.shape[1])
            details.processed = self._processed[: len(logits)]
            self.kernels.process_logits(logits, metadata, self.strategy, details.processed)

    def _allocate_outputs(self, alternatives: int) -> None:
        self._alternatives = alternatives
        fields = {
            "counts": (torch.int32, self._max_sequences),
            "tokens": (torch.int32, self._max_logit_rows),
            "chosen": (torch.float32, self._max_logit_rows),
            "top_tokens": (torch.int32, self._max_logit_rows * alternatives),
            "top_values": (torch.float32, self._max_logit_rows * alternatives),
        }
        self._outputs = Staging(fields, self.kernels.device)

    def _launch_logprobs(
        self, logits: Tensor, tokens: Tensor, counts: Tensor, details: LogprobDetails | None = None
    ) -> Download:
        buffers, rows = self._outputs.device, len(logits)
        top_tokens = buffers["top_tokens"].view(self._max_logit_rows, -1)[:rows]
        top_values = buffers["top_values"].view(self._max_logit_rows, -1)[:rows]
        out = Logprobs(buffers["chosen"][:rows], top_tokens, top_values)
        self.kernels.logprobs(logits, tokens, counts, out)
        if details:
            details.write_logits(logits, tokens, out)
        return self._outputs.download("top_values", rows * self._alternatives)


def _read_logprobs(outputs: Download, width: int, rows: slice, count: int) -> list[TokenLogprobs]:
    chosen = outputs["chosen"][rows].tolist()
    top_tokens = outputs["top_tokens"].reshape(-1, width)[rows, :count].tolist()
    top_values = outputs["top_values"].reshape(-1, width)[rows, :count].tolist()
    return [
        TokenLogprobs(logprob, tuple(zip(tokens, values, strict=True)))
        for logprob, tokens, values in zip(chosen, top_tokens, top_values, strict=True)
    ]
