"""Fills the tensors that the sampling kernels read, from a step's rows and sampling requests.

A row is one sequence here. It has a row of logits for its last token, and one for each draft.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import accumulate, chain, repeat
from operator import attrgetter, is_not
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.sampling import Mode, SamplingMetadata
from ..engine.step import Constraint, Constraints, SamplerParams, SamplingRequest, Step
from .staging import Staging

_INT, _FLOAT = torch.int32, torch.float32
_FROM_PARAMS: dict[str, tuple[torch.dtype, Callable[[SamplerParams], float]]] = {
    "keys": (torch.int64, attrgetter("key")),
    "temperatures": (_FLOAT, attrgetter("temperature")),
    "top_ks": (_INT, attrgetter("sampling.top_k")),
    "top_ps": (_FLOAT, attrgetter("sampling.top_p")),
    "min_ps": (_FLOAT, attrgetter("sampling.min_p")),
    "repetition_penalties": (_FLOAT, attrgetter("sampling.repetition_penalty")),
    "frequency_penalties": (_FLOAT, attrgetter("sampling.frequency_penalty")),
    "presence_penalties": (_FLOAT, attrgetter("sampling.presence_penalty")),
    "prompt_lengths": (_INT, attrgetter("prompt_length")),
    "min_lengths": (_INT, attrgetter("min_length")),
    "max_lengths": (_INT, attrgetter("max_length")),
}
_PER_ROW = {"modes": _INT, "positions": _INT}
_PER_ROW |= {name: dtype for name, (dtype, _) in _FROM_PARAMS.items()}
_PER_LOGIT_ROW = ("drafts", "mask_rows", "logprob_counts")
_OFFSETS = ("starts", "stop_starts", "bias_starts", "history_starts")  # one more than the rows
_RAGGED = {"stops": _INT, "bias_tokens": _INT, "biases": _FLOAT, "history": _INT, "masks": _INT}

_Columns = dict[str, np.ndarray]
_Constrained = Mapping[int, Constraint | SamplingRequest]  # by row, in ascending order


class _LogitBias(NamedTuple):
    source: Mapping[int, float]  # kept, so that no other object can get its `id`
    tokens: np.ndarray
    amounts: np.ndarray


class SamplingInputs:
    """What comes from `SamplerParams` is rewritten only in the rows where those have changed."""

    params: list[SamplerParams]  # of each row in the last `fill`
    max_logprobs: int  # the most alternatives that one of them asks for; -1 for no logprobs
    _starts: np.ndarray
    _view_shape: tuple[int, int]  # the rows and logit rows that `_views` was made for

    def __init__(
        self, max_rows: int, max_logit_rows: int, vocabulary: int, device: torch.device
    ) -> None:
        self._device = device
        self._mask_words = -(-vocabulary // 32)
        self._fields = (
            {name: (dtype, max_rows) for name, dtype in _PER_ROW.items()}
            | dict.fromkeys(_PER_LOGIT_ROW, (_INT, max_logit_rows))
            | dict.fromkeys(_OFFSETS, (_INT, max_rows + 1))
            | {name: (dtype, self._mask_words) for name, dtype in _RAGGED.items()}
        )
        self._logprobs = np.zeros(max_rows, np.int32)  # `SamplerParams.logprobs` of each row
        self._was_plain = False  # the last step had only decoding rows, with no draft or constraint
        self._biases: dict[int, _LogitBias] = {}  # by the `id` of the source
        self._allocate()

    def fill(self, step: Step, constraints: Constraints) -> np.ndarray:
        """Upload the step's inputs, and return where each row starts among the rows of logits."""
        is_plain = not step.sampling_requests and not constraints and not step.decodes.query_lens
        if is_plain and self._was_plain and step.decodes.params == self.params:
            self._staging.write("positions", np.frombuffer(step.decodes.starts, np.int32) + 1)
        else:
            self._starts = self._write(step, constraints)
        self._was_plain = is_plain
        self._staging.upload()
        return self._starts

    def tensors(self, rows: int, logit_rows: int) -> tuple[SamplingMetadata, Tensor]:
        """Return what `Kernels.sample` reads, and the counts that `Kernels.logprobs` reads."""
        if (rows, logit_rows) != self._view_shape:
            sizes = (
                dict.fromkeys(_PER_ROW, rows)
                | dict.fromkeys(_PER_LOGIT_ROW, logit_rows)
                | dict.fromkeys(_OFFSETS, rows + 1)
            )
            views = {name: view[: sizes.get(name)] for name, view in self._staging.device.items()}
            views["masks"] = views["masks"].view(-1, self._mask_words)
            logprob_counts = views.pop("logprob_counts")
            self._view_shape = rows, logit_rows
            self._views = SamplingMetadata(**views), logprob_counts
        return self._views

    def _write(self, step: Step, constraints: Constraints) -> np.ndarray:
        params = [*step.decodes.params, *[request.params for request in step.sampling_requests]]
        columns = _verification_columns(step)
        starts = columns["starts"]
        constrained: dict[int, Constraint | SamplingRequest] = dict(sorted(constraints.items()))
        for row, request in enumerate(step.sampling_requests, len(step.decodes)):
            if request.history or request.masks:
                constrained[row] = request
        columns |= _history_columns(constrained, len(params)) | _mask_columns(constrained, starts)
        if params != self.params or self._outgrows_buffer(columns):
            columns |= _stop_columns(params) | self._bias_columns(params)
            self._grow_buffer(columns)
            self._write_params(params)
        if self.max_logprobs >= 0:
            columns["logprob_counts"] = self._logprobs[: len(params)].repeat(np.diff(starts))
        for name, values in columns.items():
            self._staging.write(name, values)
        return starts

    def _bias_columns(self, params: Sequence[SamplerParams]) -> _Columns:
        """Return the logit biases. A request's are converted once, for all its rows and steps."""
        biases = [each.sampling.logit_bias for each in params]
        distinct = {id(bias): bias for bias in biases if bias}
        self._biases = {
            key: self._biases.get(key) or _convert_bias(bias) for key, bias in distinct.items()
        }
        columns = {"bias_starts": _offsets(biases)}
        if converted := [self._biases[id(bias)] for bias in biases if bias]:
            columns["bias_tokens"] = np.concatenate([each.tokens for each in converted])
            columns["biases"] = np.concatenate([each.amounts for each in converted])
        return columns

    def _allocate(self) -> None:
        self._staging = Staging(self._fields, self._device)
        self.params = []
        self._view_shape = (0, 0)

    def _write_params(self, params: list[SamplerParams]) -> None:
        old_params = chain(self.params, repeat(None))
        rows = np.fromiter(map(is_not, params, old_params), bool, len(params)).nonzero()[0]
        if changed := [params[row] for row in rows.tolist()]:
            for name, (_, read) in _FROM_PARAMS.items():
                self._staging.write(name, list(map(read, changed)), rows)
            self._logprobs[rows] = [each.logprobs for each in changed]
        self.params = params
        self.max_logprobs = int(self._logprobs[: len(params)].max())

    def _outgrows_buffer(self, columns: _Columns) -> bool:
        return any(
            len(columns[name]) > self._fields[name][1] for name in _RAGGED if name in columns
        )

    def _grow_buffer(self, columns: _Columns) -> None:
        """Double each ragged field until its column fits. A new buffer starts empty."""
        if self._outgrows_buffer(columns):
            for name, dtype in _RAGGED.items():
                while self._fields[name][1] < len(columns.get(name, ())):
                    self._fields[name] = (dtype, 2 * self._fields[name][1])
            self._allocate()


def _verification_columns(step: Step) -> _Columns:
    """Return each row's logit rows, mode and position, and the draft that each logit row judges."""
    decodes = step.decodes
    num_decodes = len(decodes)
    rows = num_decodes + len(step.sampling_requests)
    logit_rows = decodes.num_tokens + sum(
        [1 + request.drafts for request in step.sampling_requests]
    )
    starts = np.arange(rows + 1, dtype=np.int32)
    modes = np.full(rows, Mode.VERIFY.value, np.int32)
    positions = np.empty(rows, np.int32)
    drafts = np.full(logit_rows, -1, np.int32)

    positions[:num_decodes] = np.frombuffer(decodes.starts, np.int32) + 1
    if decodes.query_lens:
        ends = np.frombuffer(decodes.query_lens, np.int32).cumsum()
        starts[1 : num_decodes + 1] = ends
        # The logits after a token judge the next token, unless that belongs to the next row.
        drafts[: decodes.num_tokens - 1] = np.frombuffer(decodes.tokens, np.int32)[1:]
        drafts[ends - 1] = -1

    start = decodes.num_tokens
    for row, request in enumerate(step.sampling_requests, num_decodes):
        chunk = step.chunks[request.chunk_index]
        positions[row] = chunk.start + len(chunk.tokens) - request.drafts
        if request.refuses_drafts:
            modes[row] = Mode.REFUSE
        if request.drafts:
            drafts[start : start + request.drafts] = chunk.tokens[-request.drafts :]
        start += 1 + request.drafts
        starts[row + 1] = start
    return {"starts": starts, "modes": modes, "positions": positions, "drafts": drafts}


def _stop_columns(params: Sequence[SamplerParams]) -> _Columns:
    stops = [each.stop_tokens for each in params]
    flat = np.fromiter(chain.from_iterable(stops), np.int32)
    return {"stop_starts": _offsets(stops), "stops": flat}


def _convert_bias(bias: Mapping[int, float]) -> _LogitBias:
    return _LogitBias(bias, np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32))


def _offsets(rows: Sequence[Sized]) -> np.ndarray:
    """Return where each row starts when all are joined, and then their total length."""
    return np.fromiter(accumulate(map(len, rows), initial=0), np.int32, len(rows) + 1)


def _history_columns(constrained: _Constrained, rows: int) -> _Columns:
    lengths = np.zeros(rows + 1, np.int32)
    if not constrained:
        return {"history_starts": lengths}
    histories = [each.history for each in constrained.values()]
    lengths[1:][list(constrained)] = [len(history) // 4 for history in histories]
    return {
        "history_starts": lengths.cumsum(),
        "history": np.frombuffer(b"".join(histories), np.int32),
    }


def _mask_columns(constrained: _Constrained, starts: np.ndarray) -> _Columns:
    """Return the joined masks, and for each logit row the index of its mask or -1."""
    mask_rows = np.full(starts[-1], -1, np.int32)
    masks = {row: each.masks for row, each in constrained.items() if each.masks}
    if not masks:
        return {"mask_rows": mask_rows}
    offsets = starts.tolist()
    masked = [index for row in masks for index in range(offsets[row], offsets[row + 1])]
    mask_rows[masked] = np.arange(len(masked))
    return {"mask_rows": mask_rows, "masks": np.frombuffer(b"".join(masks.values()), np.int32)}
