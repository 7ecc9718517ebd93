"""A step's draws to the tensors that the sampling kernels read."""

from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import accumulate, chain, repeat
from operator import attrgetter, is_not

import numpy as np
import torch
from torch import Tensor

from ...kernels.sampling import Mode, SamplingMetadata
from ..engine.step import Constraint, Constraints, SamplerParams, SamplingRequest, Step
from .staging import Staging

_INT, _FLOAT = torch.int32, torch.float32
_OF_PARAMS: dict[str, tuple[torch.dtype, Callable[[SamplerParams], float]]] = {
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
_PER_ROW = {"modes": _INT, "positions": _INT} | {name: of[0] for name, of in _OF_PARAMS.items()}
_PER_DRAW = ("drafts", "mask_rows", "logprob_counts")
_CUTS = ("starts", "stop_starts", "bias_starts", "history_starts")
_RAGGED = {"stops": _INT, "bias_tokens": _INT, "biases": _FLOAT, "history": _INT, "masks": _INT}

_Columns = dict[str, np.ndarray]
_Biases = tuple[Mapping[int, float], np.ndarray, np.ndarray]  # as given, then tokens and amounts


class SamplingInputs:
    """What comes from `SamplerParams` is rewritten only in the rows where they change."""

    params: list[SamplerParams]  # of the last `fill`
    _starts: np.ndarray
    _viewed: tuple[int, int]  # the rows and draws that `_views` was cut for

    def __init__(self, rows: int, draws: int, vocabulary: int, device: torch.device) -> None:
        self._device, self._words = device, -(-vocabulary // 32)
        self._fields = (
            {name: (dtype, rows) for name, dtype in _PER_ROW.items()}
            | dict.fromkeys(_PER_DRAW, (_INT, draws))
            | dict.fromkeys(_CUTS, (_INT, rows + 1))
            | {name: (dtype, self._words) for name, dtype in _RAGGED.items()}
        )
        self._logprobs = np.zeros(rows, np.int32)  # as each row's params ask
        self._plain = False  # the last step had only decodes, and none with a constraint
        self._biases: dict[int, _Biases] = {}  # by the identity of the mapping, which it keeps
        self._allocate()

    def fill(self, step: Step, constraints: Constraints) -> np.ndarray:
        """Upload the draws, and return where each row starts among the rows of logits."""
        plain = not step.draws and not constraints
        if plain and self._plain and step.decodes.params == self.params:
            self._staging.write("positions", np.frombuffer(step.decodes.starts, np.int32) + 1)
        else:
            self._starts = self._write(step, constraints)
        self._plain = plain
        self._staging.upload()
        return self._starts

    def tensors(self, rows: int, draws: int) -> tuple[SamplingMetadata, Tensor]:
        """What `Kernels.sample` reads, and the counts that `Kernels.logprobs` reads."""
        if (rows, draws) != self._viewed:
            sizes = (
                dict.fromkeys(_PER_ROW, rows)
                | dict.fromkeys(_PER_DRAW, draws)
                | dict.fromkeys(_CUTS, rows + 1)
            )
            views = {name: view[: sizes.get(name)] for name, view in self._staging.device.items()}
            views["masks"] = views["masks"].view(-1, self._words)
            counts = views.pop("logprob_counts")
            self._viewed, self._views = (rows, draws), (SamplingMetadata(**views), counts)
        return self._views

    def _write(self, step: Step, constraints: Constraints) -> np.ndarray:
        params = [*step.decodes.params, *[draw.params for draw in step.draws]]
        columns = _of_step(step)
        starts = columns["starts"]
        constrained: dict[int, Constraint | SamplingRequest] = dict(sorted(constraints.items()))
        for row, draw in enumerate(step.draws, len(step.decodes)):
            if draw.history or draw.masks:
                constrained[row] = draw
        columns |= _histories(constrained, len(params)) | _masks(constrained, starts)
        if params != self.params or self._outgrows(columns):
            columns |= _stops(params) | self._bias_columns(params)
            self._make_room(columns)
            self._write_params(params)
        if self.most_logprobs >= 0:
            columns["logprob_counts"] = self._logprobs[: len(params)].repeat(np.diff(starts))
        for name, values in columns.items():
            self._staging.write(name, values)
        return starts

    def _bias_columns(self, params: Sequence[SamplerParams]) -> _Columns:
        """A request's biases are converted once, however many rows and steps it has."""
        biases = [each.sampling.logit_bias for each in params]
        distinct = {id(bias): bias for bias in biases if bias}
        self._biases = {
            key: self._biases.get(key) or _as_arrays(bias) for key, bias in distinct.items()
        }
        columns = {"bias_starts": _cuts(biases)}
        if rows := [self._biases[id(bias)] for bias in biases if bias]:
            columns["bias_tokens"] = np.concatenate([row[1] for row in rows])
            columns["biases"] = np.concatenate([row[2] for row in rows])
        return columns

    def _allocate(self) -> None:
        self._staging = Staging(self._fields, self._device)
        self.params = []
        self._viewed = (0, 0)

    def _write_params(self, params: list[SamplerParams]) -> None:
        old = chain(self.params, repeat(None))
        rows = np.fromiter(map(is_not, params, old), bool, len(params)).nonzero()[0]
        if changed := [params[row] for row in rows.tolist()]:
            for name, (_, read) in _OF_PARAMS.items():
                self._staging.write(name, list(map(read, changed)), rows)
            self._logprobs[rows] = [each.logprobs for each in changed]
        self.params, self.most_logprobs = params, int(self._logprobs[: len(params)].max())

    def _outgrows(self, columns: _Columns) -> bool:
        return any(
            len(columns[name]) > self._fields[name][1] for name in _RAGGED if name in columns
        )

    def _make_room(self, columns: _Columns) -> None:
        if self._outgrows(columns):
            for name, dtype in _RAGGED.items():
                while self._fields[name][1] < len(columns.get(name, ())):
                    self._fields[name] = (dtype, 2 * self._fields[name][1])
            self._allocate()


def _of_step(step: Step) -> _Columns:
    decodes, rows = len(step.decodes), len(step.decodes) + len(step.draws)
    starts = np.arange(rows + 1, dtype=np.int32)
    modes, positions = np.full(rows, Mode.VERIFY.value, np.int32), np.empty(rows, np.int32)
    positions[:decodes] = np.frombuffer(step.decodes.starts, np.int32) + 1
    drafts = np.full(rows + sum([draw.drafts for draw in step.draws]), -1, np.int32)
    start = decodes
    for row, draw in enumerate(step.draws, decodes):
        span = step.spans[draw.span]
        positions[row] = span.start + len(span.tokens) - draw.drafts
        if draw.refuses_drafts:
            modes[row] = Mode.REFUSE
        if draw.drafts:
            drafts[start : start + draw.drafts] = span.tokens[-draw.drafts :]
        starts[row + 1] = start = start + draw.drafts + 1
    return {"starts": starts, "modes": modes, "positions": positions, "drafts": drafts}


def _stops(params: Sequence[SamplerParams]) -> _Columns:
    stops = [each.stop_tokens for each in params]
    return {"stop_starts": _cuts(stops), "stops": np.fromiter(chain.from_iterable(stops), np.int32)}


def _as_arrays(bias: Mapping[int, float]) -> _Biases:
    return bias, np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)


def _cuts(rows: Sequence[Sized]) -> np.ndarray:
    return np.fromiter(accumulate(map(len, rows), initial=0), np.int32, len(rows) + 1)


def _histories(constrained: Mapping[int, Constraint | SamplingRequest], rows: int) -> _Columns:
    lengths = np.zeros(rows + 1, np.int32)
    if not constrained:
        return {"history_starts": lengths}
    histories = [each.history for each in constrained.values()]
    lengths[1:][list(constrained)] = [len(history) // 4 for history in histories]
    return {
        "history_starts": lengths.cumsum(),
        "history": np.frombuffer(b"".join(histories), np.int32),
    }


def _masks(constrained: Mapping[int, Constraint | SamplingRequest], starts: np.ndarray) -> _Columns:
    mask_rows = np.full(starts[-1], -1, np.int32)
    masks = {row: each.masks for row, each in constrained.items() if each.masks}
    if not masks:
        return {"mask_rows": mask_rows}
    cuts = starts.tolist()
    masked = [draw for row in masks for draw in range(cuts[row], cuts[row + 1])]
    mask_rows[masked] = np.arange(len(masked))
    return {"mask_rows": mask_rows, "masks": np.frombuffer(b"".join(masks.values()), np.int32)}
