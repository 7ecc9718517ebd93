"""Log-probabilities as vLLM gives them: for each position, by token id and with ranks."""

from collections.abc import Iterator, Sequence

from ...workers.common.protocol.outputs import TokenLogprobs
from .templates.tokenizer import Tokenizer

Ranked = tuple[float, int | None, str]  # logprob, rank and text


def ranked(
    tokenizer: Tokenizer, tokens: Sequence[int], entries: Sequence[TokenLogprobs], count: int
) -> Iterator[dict[int, Ranked]]:
    """Yields each position's logprobs: its own token first, then the `count` likeliest.

    A count of -1 means all the alternatives that the entry has.
    """
    for token, entry in zip(tokens, entries, strict=True):
        row: dict[int, Ranked] = {
            token: (entry.logprob, entry.rank or None, tokenizer.token_text(token))
        }
        for rank, (other, logprob) in enumerate(entry.top, 1):
            if rank <= count or count == -1 or other == token:
                row[other] = logprob, rank, tokenizer.token_text(other)
        yield row
