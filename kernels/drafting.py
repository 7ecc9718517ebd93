"""What a drafting head needs of a back end, beyond the operations of any decoder layer.

An MTP or EAGLE head computes its KV from one token's features and the *next* token. That KV is
stored in the next token's slot, so that a block's content depends only on tokens that its hash
covers. Each block also has a *tail*: the features of the last token that was computed in it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .paged_kv import PagedKV

View = Callable[[Tensor], Any]  # `DraftingKernels.indexable`, or `as_it_is`


def as_it_is(tensor: Tensor) -> Tensor:
    return tensor


class DraftingKernels(ABC):
    """The part of `Kernels` that serves drafting heads."""

    @abstractmethod
    def call(self, work: Callable[[], object]) -> None: ...

    def shift_features(self, features: Tensor, tails: Tensor, pages: PagedKV, out: Tensor) -> None:
        """Give each token the features of the token before it, and update the blocks' tails.

        A chunk's first token gets the tail of the block that holds its predecessor, or zeros at
        position 0. `tails` is `[blocks, width]`, in `Kernels.dtype`. Padding tokens get any finite
        values. A step of nothing but padding may overwrite the tail of block 0.
        """
        self.call(lambda: _shift_features(features, tails, pages, out))

    def indexable(self, tensor: Tensor) -> Any:
        """Return a view of the tensor in whichever array type indexes a few elements soonest.

        Use only what torch and NumPy both have, and never inside a recording.
        """
        return tensor

    def read_tails(self, tails: Tensor, pages: PagedKV, positions: Tensor, out: Tensor) -> None:
        """Give each row of `out` the features of the token before its sequence's position."""
        view, rows = self.indexable, len(out)
        before = view(positions)[:rows] - 1
        view(out)[:] = view(tails)[blocks_at(pages, slice(rows), before, view)]


def locate_tokens(pages: PagedKV, tokens: int) -> tuple[Tensor, Tensor]:
    """Return each token's sequence and its position there. Padding counts as the first token."""
    rows = torch.arange(tokens, dtype=torch.int32, device=pages.slots.device)
    rows *= rows < pages.starts[-1]
    owners = torch.searchsorted(pages.starts[1:-1], rows, right=True, out_int32=True)
    positions = pages.lengths[owners] - pages.starts[1:][owners] + rows
    return owners, positions.clamp_(min=0)


def blocks_at(pages: PagedKV, owners: Tensor | slice, positions: Any, view: View = as_it_is) -> Any:
    """Return the blocks that hold these positions of these sequences."""
    return view(pages.tables)[view(pages.table_starts)[owners] + positions // pages.block_size]


def _shift_features(features: Tensor, tails: Tensor, pages: PagedKV, out: Tensor) -> None:
    """Do it with shapes that never depend on a value, so that a CUDA graph can hold it."""
    size = pages.block_size
    owners, positions = locate_tokens(pages, len(features))
    ends = pages.starts[1:][owners]
    rows = ends - pages.lengths[owners] + positions
    is_first = (rows == pages.starts[owners])[:, None]
    entering = tails[blocks_at(pages, owners, (positions - 1).clamp_(min=0))]
    entering.masked_fill_((positions == 0)[:, None], 0)
    torch.where(is_first, entering, features[rows - 1], out=out)
    # All the tokens of a block write the same values, so the order of the writes does not matter.
    last_in_block = torch.minimum(rows + (size - 1 - positions % size), ends - 1)
    tails[blocks_at(pages, owners, positions)] = features[last_in_block]
