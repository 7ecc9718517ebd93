"""A model's tokenizer, for use from several threads at once."""

import json
import re
from functools import cache
from typing import Any

from tokenizers.models import BPE, Unigram
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ....workers.common.marked_encoder import MarkedEncoder
from .token_cache import TokenCache

_SLICE = 2**16  # characters
_CACHED_WORDS = 2000  # each thread keeps its own, at about 330 bytes a word
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Encodes prompts and decodes tokens, with the Rust backend of a transformers tokenizer."""

    def __init__(self, pretrained: Any, start_token_id: int | None = None) -> None:
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        if isinstance(self._backend.model, BPE | Unigram):
            self._backend.model._resize_cache(_CACHED_WORDS)
        self._start = start_token_id
        # A GGUF file can ask for a start token that its chat template does not write.
        starts_chats = start_token_id is None and pretrained.init_kwargs.get("chat_starts_with_bos")
        self._chat_start = pretrained.bos_token_id if starts_chats else None
        self._encoder = MarkedEncoder(self._backend, pretrained.unk_token_id)
        self._turns = TokenCache(self._backend, self._encoder)
        self._added = self._backend.get_added_tokens_decoder()
        decoder = self._backend.decoder
        self._byte_level = bool(decoder) and _is_byte_level(json.loads(decoder.__getstate__()))
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: id for id, token in self._added.items()}
        self.size: int = self._backend.get_vocab_size()
        self.token_bytes = cache(self._token_bytes)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._encoder.ids([text], add_special_tokens)[0]

    def encode_prompt(
        self,
        text: str,
        templated: bool,
        salt: str = "",
        add_special_tokens: bool | None = None,
        tenant: str = "",
    ) -> list[int]:
        """Tokenizes a prompt, which is `templated` if a chat template rendered it.

        By default a chat template writes its own start token, and plain text gets one.
        """
        if add_special_tokens is False and not templated:
            return self.encode(text)
        if templated and self._chat_start is not None:
            return _starting_with(self._chat_start, self._turns.encode(text, salt, tenant))
        if templated and not add_special_tokens:
            tokens = self._turns.encode(text, salt, tenant)
        else:
            tokens = self.encode(text, add_special_tokens=self._start is None)
        return _starting_with(self._start, tokens)

    def forget(self, tenant: str | None) -> None:
        """Drops a tenant's cached text.

        The backend's word cache has no owners, so it is cleared.
        """
        self._turns.forget(tenant)
        if isinstance(self._backend.model, BPE | Unigram):
            self._backend.model._clear_cache()

    def head(self, text: str, tokens: int) -> str:
        """Returns `text`, or if it is very long, a prefix that has well over `tokens` tokens."""
        return text[: self._characters_for(text, tokens, from_end=False)]

    def tail(self, text: str, tokens: int) -> str:
        """Returns `text`, or if it is very long, a suffix that has well over `tokens` tokens."""
        return text[-self._characters_for(text, tokens, from_end=True) :]

    def _characters_for(self, text: str, tokens: int, from_end: bool) -> int:
        """Returns how many characters at one end of `text` have well over `tokens` tokens.

        The cost is bounded, however long the text is.
        """
        if len(text) <= max(8 * tokens, 16 * _SLICE):
            return len(text)
        taken = 0
        while taken < len(text) and tokens >= 0:
            start = len(text) - taken - _SLICE if from_end else taken
            tokens -= len(self.encode(text[max(start, 0) : start + _SLICE]))
            taken += _SLICE
        return taken + _SLICE

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode_batch([tokens], skip_special_tokens=False)[0]

    def piece(self, token: int) -> str:
        """Returns a token as the vocabulary spells it, or "" for an id that only the model has."""
        return self._backend.id_to_token(token) or ""

    def token_text(self, token: int) -> str:
        """Returns one token's text, in which part of a character becomes U+FFFD."""
        return self.token_bytes(token).decode(errors="replace")

    def _token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token stands for, which may be part of a character."""
        piece = self.piece(token)
        if token in self._added:
            return piece.encode()
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


def _starting_with(start: int | None, tokens: list[int]) -> list[int]:
    return tokens if start is None or tokens[:1] == [start] else [start, *tokens]


def _is_byte_level(decoder: dict[str, Any]) -> bool:
    return decoder["type"] == "ByteLevel" or any(map(_is_byte_level, decoder.get("decoders", ())))
