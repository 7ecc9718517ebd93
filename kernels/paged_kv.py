"""Where the KV of a step's sequences lies in the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True)
class PagedKV:
    """Attention metadata: where one cache group keeps the KV of each sequence in a step.

    Each sequence contributes one query chunk, a run of consecutive new tokens. A padding sequence
    has an empty chunk. Padding tokens follow the last chunk and have slot -1. A block table entry
    that is wholly outside the window is -1. Cache contents past a sequence's length are undefined.
    """

    starts: Tensor  # [sequences + 1] the first token of each query chunk
    lengths: Tensor  # [sequences] the position of the chunk's last token, plus one
    table_starts: Tensor  # [sequences] where each sequence's block table begins in `tables`
    tables: Tensor  # block ids, ragged; entry i of a table holds positions from i * block_size
    slots: Tensor  # [tokens] block * block_size + offset
    block_size: int
    window: int | None  # a token attends to this many positions, its own included
    # [tokens] how many later positions each token also sees, for two-way attention inside an image.
    # They lie in the token's own chunk, and the last visible position never falls along a chunk.
    lookahead: Tensor | None = None
    # No token attends to a position before this one, except to its own. It is 0, or 1 for a head
    # whose KV is stored one slot late. It is never used with `lookahead`.
    first: int = 0
    # Each sequence's (new tokens, length) on the host. A recorded pass has none, since it is
    # replayed for other steps.
    host_sizes: Sequence[tuple[int, int]] | None = None
    # What a back end has derived from the fields above, for later layers of the pass to reuse.
    plans: dict[Any, Any] | None = None

    def for_one_pass(self) -> Self:
        """Return a copy whose users share their plans. Its tensors must not change meanwhile."""
        return replace(self, plans={})
