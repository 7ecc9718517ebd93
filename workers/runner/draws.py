"""A step's draws to the tensors that the sampling kernels read."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from ...kernels.draws import Draws, Mode
from ..engine.step import Draw, DrawParams, Span
from .staging import Staging

_INT, _FLOAT = torch.int32, torch.float32
_OF_PARAMS: dict[str, tuple[torch.dtype, Callable[[DrawParams], float]]] = {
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
_MODES = {False: int(Mode.VERIFY), True: int(Mode.REFUSE)}


class DrawInputs:
    """What comes from `DrawParams` is rewritten only when the batch's change."""

    _params: list[DrawParams]
    _viewed: tuple[int, int]  # the rows and draws that `_views` was cut for

    def __init__(self, rows: int, draws: int, vocabulary: int, device: torch.device) -> None:
        self._device, self._words = device, -(-vocabulary // 32)
        self._fields = (
            {name: (dtype, rows) for name, dtype in _PER_ROW.items()}
            | dict.fromkeys(_PER_DRAW, (_INT, draws))
            | dict.fromkeys(_CUTS, (_INT, rows + 1))
            | {name: (dtype, self._words) for name, dtype in _RAGGED.items()}
        )
        self._allocate()

    def fill(self, draws: Sequence[Draw], spans: Sequence[Span]) -> list[int]:
        """Upload the draws, and return where each row starts among the rows of logits."""
        params, drafts = [draw.params for draw in draws], [draw.drafts for draw in draws]
        starts = list(accumulate([count + 1 for count in drafts], initial=0))
        fed = [spans[draw.span] for draw in draws]
        columns: dict[str, np.ndarray | list] = {
            "starts": starts,
            "modes": [_MODES[draw.refuses_drafts] for draw in draws],
            "positions": [s.start + len(s.tokens) - n for s, n in zip(fed, drafts, strict=True)],
            **_drafts(fed, drafts, starts),
            **_histories([draw.history for draw in draws]),
            **_masks([draw.masks for draw in draws], starts),
        }
        if params != self._params or self._outgrows(columns):
            columns |= _of_params(params)
            self._make_room(columns)
            self._params = params
            self.most_logprobs = max(each.logprobs for each in params)
        if self.most_logprobs >= 0:
            columns["logprob_counts"] = np.repeat([p.logprobs for p in params], np.diff(starts))
        for name, values in columns.items():
            self._staging.write(name, values)
        self._staging.upload()
        return starts

    def tensors(self, rows: int, draws: int) -> tuple[Draws, Tensor]:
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
            self._viewed, self._views = (rows, draws), (Draws(**views), counts)
        return self._views

    def _allocate(self) -> None:
        self._staging = Staging(self._fields, self._device)
        self._params = []
        self._viewed = (0, 0)

    def _outgrows(self, columns: dict[str, np.ndarray | list]) -> bool:
        return any(len(columns.get(name, ())) > self._fields[name][1] for name in _RAGGED)

    def _make_room(self, columns: dict[str, np.ndarray | list]) -> None:
        if self._outgrows(columns):
            for name, dtype in _RAGGED.items():
                while self._fields[name][1] < len(columns.get(name, ())):
                    self._fields[name] = (dtype, 2 * self._fields[name][1])
            self._allocate()


def _of_params(params: Sequence[DrawParams]) -> dict[str, list]:
    stops = [each.stop_tokens for each in params]
    biases = [each.sampling.logit_bias for each in params]
    return {name: list(map(read, params)) for name, (_, read) in _OF_PARAMS.items()} | {
        "stop_starts": list(accumulate(map(len, stops), initial=0)),
        "stops": list(chain.from_iterable(stops)),
        "bias_starts": list(accumulate(map(len, biases), initial=0)),
        "bias_tokens": list(chain.from_iterable(biases)),
        "biases": [value for bias in biases if bias for value in bias.values()],
    }


def _drafts(fed: Sequence[Span], counts: Sequence[int], starts: list[int]) -> dict[str, list]:
    drafts = [-1] * starts[-1]
    for span, count, start in zip(fed, counts, starts, strict=False):
        if count:
            drafts[start : start + count] = span.tokens[-count:]
    return {"drafts": drafts}


def _histories(histories: Sequence[bytes]) -> dict[str, np.ndarray | list]:
    if not any(histories):
        return {"history_starts": [0] * (len(histories) + 1)}
    return {
        "history_starts": list(accumulate([len(h) // 4 for h in histories], initial=0)),
        "history": np.frombuffer(b"".join(histories), np.int32),
    }


def _masks(masks: Sequence[bytes], starts: list[int]) -> dict[str, np.ndarray | list]:
    rows = [-1] * starts[-1]
    if not any(masks):
        return {"mask_rows": rows}
    used = 0
    for mask, (start, end) in zip(masks, pairwise(starts), strict=True):
        if mask:
            rows[start:end] = range(used, used + end - start)
            used += end - start
    return {"mask_rows": rows, "masks": np.frombuffer(b"".join(masks), np.int32)}
