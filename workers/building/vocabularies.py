"""Builds what the engine knows of a tokenizer: a model's, or that of an adapter with new tokens."""

from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import Any

from ...configs.engine import EngineSettings
from ..common.protocol.requests import Adapter
from ..engine.sampling.grammar import GrammarCompiler, index_vocabulary
from ..engine.sampling.vocabulary import Vocabulary
from ..models.checkpoint import Checkpoint
from ..models.checkpoint.adapter_tokenizer import CACHED_TOKENIZERS, AdapterTokenizer
from ..models.spec import ModelSpec
from ..runner.suppression import read_suppressed_tokens


class Vocabularies:
    """Has the vocabulary and the grammar compiler of a model, and builds those of its adapters."""

    def __init__(self, checkpoint: Checkpoint, model: ModelSpec, settings: EngineSettings) -> None:
        self._settings = settings
        self._end_token_ids = checkpoint.eos_token_ids
        self._size = model.embeddings.own_tokens
        self._num_logits = model.vocabulary
        self._suppressed = read_suppressed_tokens(checkpoint, self._size)
        self.base = self._build(checkpoint.tokenizer, self._size, self._end_token_ids)
        self._cached = lru_cache(CACHED_TOKENIZERS)(self._load)
        self._loading = Lock()  # so that a burst of requests reads its adapter's tokenizer once

    def of_adapter(self, adapter: Adapter) -> tuple[Vocabulary, GrammarCompiler]:
        """Return those of an adapter that has its own tokenizer, or raise `InvalidRequest`."""
        with self._loading:
            return self._cached(adapter)

    def _load(self, adapter: Adapter) -> tuple[Vocabulary, GrammarCompiler]:
        own = AdapterTokenizer.load(adapter)
        size = max(self._size, own.num_tokens)
        return self._build(own.pretrained, size, own.end_token_ids(self._end_token_ids))

    def _build(
        self, tokenizer: Any, size: int, end_token_ids: tuple[int, ...]
    ) -> tuple[Vocabulary, GrammarCompiler]:
        backend = tokenizer.backend_tokenizer
        added_tokens = backend.get_added_tokens_decoder()
        vocabulary = Vocabulary(
            size,
            backend.decode,
            special=frozenset(id for id, token in added_tokens.items() if token.special),
            suppressed=self._suppressed,
            spare=self._num_logits - size,
        )
        if self._settings.speculation.strategy == "nucleus":
            vocabulary = replace(vocabulary, reasoning=_reasoning_tokens(tokenizer))
        index = partial(index_vocabulary, tokenizer, self._num_logits, list(end_token_ids))
        mask_s = self._settings.max_mask_ms / 1000
        return vocabulary, GrammarCompiler(index, self._num_logits, mask_s)


def _reasoning_tokens(tokenizer: Any) -> tuple[int, int] | None:
    """Return the ids of `<think>` and `</think>`, if the vocabulary has both."""
    added_tokens = tokenizer.get_added_vocab()
    start, end = added_tokens.get("<think>"), added_tokens.get("</think>")
    return None if start is None or end is None else (start, end)
