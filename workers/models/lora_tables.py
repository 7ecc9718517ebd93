"""Applies an adapter's changes to the input embeddings and to the output layer.

Few adapters have any, and they can be as large as the model's own tables. So they have no banks:
they are copied to the device with their adapter, and run outside the recorded pass. Each is
computed for all of a step's rows and kept for its own, so the host need not know which those are.
Every tensor-parallel rank holds them whole.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.interface import Kernels
from ...kernels.linear import Matrix
from ..common.adapter_files import INPUT_TABLE, OUTPUT_TABLE
from .decoder import Decoder
from .layers.embeddings import Embeddings
from .lora import TABLES, AdapterWeights

_RANK_MULTIPLE = 16  # ranks are padded with zeros to a size that every matmul takes
_ABSENT_LOGIT = -1e9  # of a token that the adapter's table lacks; finite, so logprobs are too
_COMPARED_ROWS = 4096  # at a time


class InputChange:
    """One adapter's input embeddings, on the device."""

    def __init__(self, adapter: AdapterWeights, decoder: Decoder) -> None:
        self._kernels = kernels = decoder.kernels
        embeddings = decoder.embeddings
        vocabulary = embeddings.vocabulary
        self._scale = embeddings.scale
        # Each token's index among the rows that replace the model's, or -1, and those rows.
        self._replacements = []
        for ids, rows in _replacements(adapter, INPUT_TABLE, embeddings.input, decoder):
            indices = torch.full((vocabulary,), -1).index_copy(0, ids, torch.arange(len(ids)))
            self._replacements.append((indices.to(kernels.device), rows.to(kernels.device)))
        self._lora = None
        if lora := _lora(adapter, INPUT_TABLE):
            down, up = lora
            down = F.pad(down, (0, vocabulary - down.shape[1])).T
            self._lora = down.contiguous().to(kernels.device), kernels.pack(up.T.contiguous())

    def apply(self, tokens: Tensor, own: Tensor, out: Tensor) -> None:
        """Change the embeddings in `out` of the tokens for which `own` is true."""
        for indices, rows in self._replacements:
            found = indices[tokens]
            replaced = (rows[found].float() * self._scale).to(out.dtype)
            torch.where((own & (found >= 0))[:, None], replaced, out, out=out)
        if self._lora:
            down, up = self._lora
            update = _linear(self._kernels, down[tokens].to(out.dtype), up, out.dtype)
            torch.where(own[:, None], out + update * self._scale, out, out=out)


class OutputChange:
    """One adapter's output layer, on the device."""

    def __init__(self, adapter: AdapterWeights, decoder: Decoder) -> None:
        self._kernels = kernels = decoder.kernels
        self._replacements = [
            (ids.to(kernels.device), kernels.pack(rows))
            for ids, rows in _replacements(
                adapter, OUTPUT_TABLE, decoder.embeddings.output, decoder
            )
        ]
        ceilings = _logit_ceilings(adapter, decoder.embeddings)
        self._first_absent = int((ceilings == math.inf).cumprod(0).sum())
        self._ceilings = ceilings[self._first_absent :].to(kernels.device)
        self._lora = None
        if lora := _lora(adapter, OUTPUT_TABLE):
            self._lora = kernels.pack(lora[0]), kernels.pack(lora[1].T.contiguous())

    def apply(self, states: Tensor, own: Tensor, logits: Tensor) -> None:
        """Change the rows of `logits`, before any soft cap, for which `own` is true."""
        kernels = self._kernels
        for ids, rows in self._replacements:
            replaced = _linear(kernels, states, rows, torch.float32)
            logits[:, ids] = torch.where(own[:, None], replaced, logits[:, ids])
        if self._lora:
            down, up = self._lora
            reduced = _linear(kernels, states, down, states.dtype)
            update = _linear(kernels, reduced, up, torch.float32)
            kept = logits[:, : up.outputs]
            torch.where(own[:, None], kept + update, kept, out=kept)

    def exclude_absent(self, own: Tensor, logits: Tensor) -> None:
        """Rule out the tokens for which the adapter's output layer has no row."""
        last = logits[:, self._first_absent :]
        torch.where(own[:, None], last.minimum(self._ceilings), last, out=last)


def changes_table(adapter: AdapterWeights, end: str) -> bool:
    return any(layer == TABLES and name.startswith(end) for layer, name in adapter.factors)


def num_tokens(adapter: AdapterWeights, embeddings: Embeddings) -> int:
    """Return the size of the adapter's vocabulary, which is at least the model's."""
    counts = (1 + int(ids.max()) for ids, _ in filter(None, _given_rows(adapter, INPUT_TABLE)))
    return max([embeddings.own_tokens, *counts])


def _given_rows(adapter: AdapterWeights, end: str) -> list[tuple[Tensor, Tensor] | None]:
    """Return the token ids and rows of the adapter's whole table, and of its trained tokens."""
    return [adapter.factors.get((TABLES, f"{end}.{kind}")) for kind in ("table", "rows")]


def _logit_ceilings(adapter: AdapterWeights, embeddings: Embeddings) -> Tensor:
    """Return the highest logit of each token, which is infinite if it has an output row."""
    table, trained = _given_rows(adapter, OUTPUT_TABLE)
    ceilings = torch.full((embeddings.vocabulary,), -math.inf)
    ceilings[: num_tokens(adapter, embeddings)] = _ABSENT_LOGIT
    ceilings[: len(table[0]) if table else embeddings.own_tokens] = math.inf
    if trained:
        ceilings[trained[0]] = math.inf
    return ceilings


def _replacements(
    adapter: AdapterWeights, end: str, base: Matrix, decoder: Decoder
) -> list[tuple[Tensor, Tensor]]:
    """Return token ids and the rows that they get: those of a whole table, then trained ones.

    PEFT saves the model's own table beside a LoRA of it, and of such a copy only the new tokens are
    kept. One of several ranks cannot tell, since it holds only a part of the model's table.
    """
    table, trained = _given_rows(adapter, end)
    size = decoder.embeddings.own_tokens
    if table and not decoder.exchange and _begins_with(base, table[1][:size], decoder.kernels):
        table = table[0][size:], table[1][size:]
    return [pair for pair in (table, trained) if pair and len(pair[0])]


def _begins_with(base: Matrix, rows: Tensor, kernels: Kernels) -> bool:
    """Return whether `rows` are the first rows of a packed table that is not quantised."""
    if not base.data.is_floating_point():
        return False
    ids = torch.arange(len(rows), dtype=torch.int32, device=kernels.device)
    for some_ids, some_rows in zip(
        ids.split(_COMPARED_ROWS), rows.split(_COMPARED_ROWS), strict=True
    ):
        held = torch.empty(some_rows.shape, dtype=kernels.dtype, device=kernels.device)
        kernels.embed(some_ids, base, 1.0, held)
        if not torch.equal(held, some_rows.to(held)):
            return False
    return True


def _lora(adapter: AdapterWeights, end: str) -> tuple[Tensor, Tensor] | None:
    if not (pair := adapter.factors.get((TABLES, f"{end}.lora"))):
        return None
    padding = (0, 0, 0, -len(pair[0]) % _RANK_MULTIPLE)
    return F.pad(pair[0], padding), F.pad(pair[1], padding)


def _linear(kernels: Kernels, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(len(x), matrix.outputs, dtype=dtype)
    kernels.linear(x, matrix, out)
    return out
