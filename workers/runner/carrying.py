"""Starts a step from drafts that the step before it accepted, which only the device knows yet.

The host lays such a step out as if no draft had been accepted. These functions move each decoding
row on by its count of accepted drafts. None of them waits for the device.
"""

import numpy as np
import torch
from torch import Tensor

from ...kernels.drafting import View, as_it_is, blocks_at, locate_tokens
from ..engine.step import DecodeRows
from ..models.layers.base import ForwardBatch


def move_rows(
    batch: ForwardBatch,
    shifts: Tensor | int,
    tokens: int,
    groups: int | None = None,
    view: View = as_it_is,
) -> None:
    """Move the batch's first rows, which have `tokens` tokens in all, on by `shifts` positions.

    One number moves rows of one token each. Only the first `groups` cache groups get new slots.
    With one token in each row, `view` may be `Kernels.indexable`.
    """
    pages = batch.pages[0]
    rows, moves = (tokens, shifts) if isinstance(shifts, int) else (len(shifts), view(shifts))
    lengths = view(pages.lengths)[:rows]
    lengths += moves
    owners: Tensor | slice = slice(rows)
    if tokens == rows:
        positions = lengths - 1
    else:
        assert isinstance(shifts, Tensor)
        owners, positions = locate_tokens(pages, tokens)
        moves = shifts[owners]
    rotary_positions = view(batch.positions)[:tokens]
    rotary_positions += moves
    offsets = positions % pages.block_size
    for group in batch.pages[:groups]:
        blocks = blocks_at(group, owners, positions, view)
        view(group.slots)[:tokens] = blocks * pages.block_size + offsets


class CarriedStates:
    """The same for recurrent state: which logged drafts to replay, and where a block ends."""

    def __init__(self, decodes: DecodeRows, batch: ForwardBatch, accepted: Tensor) -> None:
        """Adjust the batch's recurrent metadata. Call this after `move_rows`."""
        metadata, pages = batch.recurrent_metadata, batch.pages[0]
        assert metadata
        rows, tokens = len(decodes), decodes.num_tokens
        starts = metadata.replay_starts
        old_starts, counts = starts.clone(), starts.diff()
        counts[:rows] = torch.minimum(counts[:rows], accepted)
        starts[1:] = counts.cumsum(0)
        entries = torch.arange(len(metadata.replays), dtype=torch.int32, device=starts.device)
        owners = torch.searchsorted(starts[1:-1], entries, right=True)
        sources = (entries + (old_starts - starts)[owners]).clamp_(max=len(entries) - 1)
        metadata.replays.copy_(metadata.replays[sources])

        self._states = decodes.states
        slots = np.array([state.boundary_snapshot for state in decodes.states], np.int32)
        self._saving_rows = (slots >= 0).nonzero()[0].tolist()
        if self._saving_rows:
            host = torch.from_numpy(slots)
            host = host.pin_memory() if starts.is_cuda else host
            owners, positions = locate_tokens(pages, tokens)
            snapshots = host.to(starts.device, non_blocking=True)[owners]
            ends_block = ((positions + 1) % pages.block_size == 0) & (snapshots >= 0)
            saves, is_draft = metadata.saves[:tokens], metadata.logs[:tokens] >= 0
            torch.where(ends_block & is_draft, snapshots, saves, out=saves)
            self._first_ends_block = ends_block[pages.starts[:rows]]

    def copy_first_states(self, slots: Tensor) -> None:
        """Fill the snapshots that fall on a row's first token, once the layers have run."""
        for row in self._saving_rows:
            state = self._states[row]
            snapshot = slots[state.boundary_snapshot]
            torch.where(self._first_ends_block[row], slots[state.target], snapshot, out=snapshot)
