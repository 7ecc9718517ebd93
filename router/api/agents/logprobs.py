"""Finds the tokens that spell an answer's text, so that a text block can show their logprobs."""

from bisect import bisect_left, bisect_right

from ....workers.common.protocol.outputs import TokenLogprobs
from ...frontend.events import Choice
from ...frontend.templates.tokenizer import Tokenizer


class TextTokens:
    """Pairs each piece of text with its tokens, and passes over those of markup and reasoning."""

    def __init__(self, tokenizer: Tokenizer, reasoning_closer: str) -> None:
        self._closer = reasoning_closer.encode()
        self._tokenizer = tokenizer
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._data = bytearray()  # the bytes of all the tokens
        self._ends: list[int] = []  # where each token ends in `_data`
        self._position = 0  # in `_data`, after the last piece
        self._taken = 0  # the tokens that have been returned or passed over

    def add(self, choice: Choice) -> None:
        self._token_ids += choice.token_ids
        self._logprobs += choice.logprobs or ()
        for token in choice.token_ids:
            self._data += self._tokenizer.token_bytes(token)
            self._ends.append(len(self._data))

    def pass_over_reasoning(self, reasoning_tokens: int) -> None:
        """Continue after the reasoning that opens the answer, whose words the text may repeat."""
        if reasoning_tokens and not self._position:
            self._position = self._ends[min(reasoning_tokens, len(self._ends)) - 1]
            closer = self._data.find(self._closer, self._position)
            if closer >= 0:
                self._position = closer + len(self._closer)

    def take(self, text: str) -> tuple[list[int], list[TokenLogprobs]]:
        """Return the tokens of the next piece of text, without any that an earlier piece had.

        Bytes that are no valid UTF-8 cannot be found again from their text. Such a piece gets
        all the tokens so far.
        """
        data = text.encode()
        start = self._data.find(data, self._position)
        if start >= 0:
            self._position = start + len(data)
        else:
            start, self._position = self._position, len(self._data)
        first = max(self._taken, bisect_right(self._ends, start))
        self._taken = min(bisect_left(self._ends, self._position) + 1, len(self._ends))
        return self._token_ids[first : self._taken], self._logprobs[first : self._taken]
