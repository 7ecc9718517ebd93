"""Formats logprobs for chat and completions as OpenAI does, and for prompts as vLLM does."""

import codecs
from collections.abc import Sequence
from typing import Any

from ....workers.common.protocol.outputs import TokenLogprobs
from ...frontend.events import Prompt
from ...frontend.logprobs import ranked
from ...frontend.options.options import Options
from ...frontend.templates.tokenizer import Tokenizer
from ..server.responses import json_fragment

MIN_LOGPROB = -9999.0  # JSON has no -inf


def chat_logprobs(
    tokenizer: Tokenizer, options: Options, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]
) -> dict[str, Any]:
    """Return the `logprobs` field of a chat choice."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        name = _name(tokenizer, options, token)
        data = tokenizer.token_bytes(token)
        return {"token": name, "bytes": list(data), "logprob": max(MIN_LOGPROB, logprob)}

    return {
        "content": [
            json_fragment(
                entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            )
            for token, (logprob, top, *_) in zip(tokens, logprobs, strict=True)
        ]
    }


def prompt_logprobs(tokenizer: Tokenizer, count: int, prompt: Prompt) -> list[Any]:
    """Return vLLM's `prompt_logprobs`, with `count` alternatives. The first token has none."""
    rows = ranked(tokenizer, prompt.token_ids[1:], prompt.logprobs or (), count)
    return [None] + [
        json_fragment(
            {
                str(token): {
                    "logprob": max(MIN_LOGPROB, logprob),
                    "rank": rank,
                    "decoded_token": text,
                }
                for token, (logprob, rank, text) in row.items()
            }
        )
        for row in rows
    ]


class TextLogprobs:
    """Builds one completion choice's `logprobs`, with each token's offset in the text."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0
        self._unsent = _columns()

    def add_prompt(
        self, text: str, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]
    ) -> None:
        for token, entry in zip(tokens, [None, *logprobs], strict=True):
            piece = self._add(token, entry, self._options.top_logprobs)
            # The tokenizer may have added a start token, or a space, that the text lacks.
            shown = (part for part in (piece, piece[1:]) if text.startswith(part, self._offset))
            self._offset += len(next(shown, ""))
        self._decoder.reset()
        self._offset = len(text)

    def add(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> None:
        for token, entry in zip(tokens, logprobs, strict=True):
            piece = self._add(token, entry, count=None)
            shown = self._options.skip_special_tokens is False
            if shown or token not in self._tokenizer.special_ids:
                self._offset += len(piece)

    def take(self) -> dict[str, list[Any]]:
        """Return the entries that were added since the last call."""
        columns, self._unsent = self._unsent, _columns()
        return columns

    def _add(self, token: int, entry: TokenLogprobs | None, count: int | None) -> str:
        """Add a token with `count` alternatives or all, and return the text that it completes."""
        data = self._tokenizer.token_bytes(token)
        self._unsent["tokens"].append(_name(self._tokenizer, self._options, token))
        self._unsent["text_offset"].append(self._offset)
        self._unsent["token_logprobs"].append(entry and max(MIN_LOGPROB, entry.logprob))
        self._unsent["top_logprobs"].append(
            entry and json_fragment(self._alternatives(token, entry, count))
        )
        return self._decoder.decode(data)

    def _alternatives(
        self, chosen: int, entry: TokenLogprobs, count: int | None
    ) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top[:count], (chosen, entry.logprob)):
            top.setdefault(_name(self._tokenizer, self._options, token), max(MIN_LOGPROB, logprob))
        return top


def _columns() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _name(tokenizer: Tokenizer, options: Options, token: int) -> str:
    """Return how a token is shown: as its id if asked, or its text, or else its escaped bytes."""
    if options.return_tokens_as_token_ids:
        return f"token_id:{token}"
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
