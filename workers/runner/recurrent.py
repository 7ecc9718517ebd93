"""Turns a step's `StateChunk`s into the `RecurrentMetadata` that recurrent layers read."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from ...kernels.recurrent import RecurrentMetadata
from ..common.protocol.worker_info import Capacity
from ..engine.step import DecodeRows, QueryChunk, StateChunk
from .staging import Staging


def recurrent_counts(capacity: Capacity) -> dict[str, int]:
    """Return the length of each input buffer that recurrent layers need."""
    return {
        "sources": capacity.sequences,
        "replay_starts": capacity.sequences + 1,
        "saves": capacity.step_tokens,
        "logs": capacity.step_tokens,
        "replays": max(1, capacity.log_rows),
    }


def state_chunks(decodes: DecodeRows, chunks: Sequence[QueryChunk]) -> list[StateChunk]:
    return [*decodes.states, *[chunk.state for chunk in chunks if chunk.state]]


def fill_recurrent_metadata(
    staging: Staging, states: list[StateChunk], starts: np.ndarray, tokens: int
) -> None:
    """Write the input buffers. Both the sequences' `starts` and `tokens` include the padding."""
    saves, logs = np.full((2, tokens), -1, np.int32)
    sources = np.full(len(starts) - 1, -1)
    replay_counts = np.zeros(len(starts), np.int32)
    replays: list[int] = []
    bounds = pairwise(starts.tolist())
    for index, (state, (start, end)) in enumerate(zip(states, bounds, strict=False)):
        sources[index] = state.source
        replay_counts[index + 1] = len(state.replays)
        replays += state.replays
        for count, slot in state.snapshots:
            saves[start + count - 1] = slot
        drafts_start = end - len(state.logs)
        if drafts_start > start:
            saves[drafts_start - 1] = state.target
        if state.logs:
            logs[drafts_start:end] = state.logs
    staging.write("sources", sources)
    staging.write("saves", saves)
    staging.write("logs", logs)
    staging.write("replay_starts", replay_counts.cumsum())
    staging.write("replays", replays)


def recurrent_metadata_of(
    tensors: Mapping[str, Tensor],
    tokens: int,
    sequences: int,
    host: RecurrentMetadata | None = None,
) -> RecurrentMetadata:
    """Return views of the input buffers for a forward pass of that size."""
    return RecurrentMetadata(
        starts=tensors["starts"][: sequences + 1],
        sources=tensors["sources"][:sequences],
        saves=tensors["saves"][:tokens],
        logs=tensors["logs"][:tokens],
        replay_starts=tensors["replay_starts"][: sequences + 1],
        replays=tensors["replays"],
        host=host,
    )


def copy_last_states(states: list[StateChunk], starts: np.ndarray, slots: Tensor) -> None:
    """Fill the snapshots that fall on a sequence's last token before its drafts.

    The kernels save a token's state to one slot only, and that token's goes to the target slot.
    """
    for index, state in enumerate(states):
        for count, slot in state.snapshots:
            if count == starts[index + 1] - starts[index] - len(state.logs):
                slots[slot].copy_(slots[state.target])
