"""Log-probabilities in the two forms of OpenAI's protocol."""

import codecs
from collections.abc import Sequence
from typing import Any

from ....workers.protocol.outputs import TokenLogprobs
from ...frontend.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no -inf


def chat_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]
) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes(token)
        return {"token": _spelled(data), "bytes": list(data), "logprob": max(_LEAST, logprob)}

    return {
        "content": [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            for token, (logprob, top) in zip(tokens, logprobs, strict=True)
        ]
    }


class TextLogprobs:
    """The legacy form, for one choice. It says where in the choice's text each token begins."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0
        self._unsent = _columns()

    def add_prompt(
        self, text: str, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]
    ) -> None:
        for token, entry in zip(tokens, [None, *logprobs], strict=True):
            piece = self._add(token, entry)
            # The tokenizer may have added a start token, or a space, that the text lacks.
            shown = (part for part in (piece, piece[1:]) if text.startswith(part, self._offset))
            self._offset += len(next(shown, ""))
        self._decoder.reset()
        self._offset = len(text)

    def add(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> None:
        for token, entry in zip(tokens, logprobs, strict=True):
            piece = self._add(token, entry)
            if token not in self._tokenizer.special_ids:
                self._offset += len(piece)

    def take(self) -> dict[str, list[Any]]:
        columns, self._unsent = self._unsent, _columns()
        return columns

    def _add(self, token: int, entry: TokenLogprobs | None) -> str:
        data = self._tokenizer.token_bytes(token)
        self._unsent["tokens"].append(_spelled(data))
        self._unsent["text_offset"].append(self._offset)
        self._unsent["token_logprobs"].append(entry and max(_LEAST, entry.logprob))
        self._unsent["top_logprobs"].append(entry and self._alternatives(token, entry))
        return self._decoder.decode(data)

    def _alternatives(self, chosen: int, entry: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (chosen, entry.logprob)):
            top.setdefault(_spelled(self._tokenizer.token_bytes(token)), max(_LEAST, logprob))
        return top


def _columns() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _spelled(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
