"""What a step's spans do with recurrent state, as the tensors of a `RecurrentMetadata`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from ...kernels.recurrent import RecurrentMetadata
from ..common.protocol.worker_info import Capacity
from ..engine.step import DecodeRows, QueryChunk, StateChunk
from .staging import Staging


def recurrent_counts(capacity: Capacity) -> dict[str, int]:
    tokens, spans, rows = capacity.step_tokens, capacity.sequences, max(1, capacity.log_rows)
    counts = {"sources": spans, "replay_starts": spans + 1, "saves": tokens, "logs": tokens}
    return counts | {"replays": rows}


def state_chunks(decodes: DecodeRows, spans: Sequence[QueryChunk]) -> list[StateChunk]:
    return [*decodes.states, *[span.state for span in spans if span.state]]


def fill_recurrent_metadata(
    staging: Staging, states: list[StateChunk], starts: np.ndarray, tokens: int
) -> None:
    """`starts` and `tokens` include the padding."""
    saves, logs = np.full((2, tokens), -1, np.int32)
    sources, replay_starts = np.full(len(starts) - 1, -1), np.zeros(len(starts), np.int32)
    replays: list[int] = []
    cuts = pairwise(starts.tolist())
    for at, (state, (start, end)) in enumerate(zip(states, cuts, strict=False)):
        sources[at], replay_starts[at + 1] = state.source, len(state.replays)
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
    staging.write("replay_starts", replay_starts.cumsum())
    staging.write("replays", replays)


def recurrent_metadata_of(
    tensors: Mapping[str, Tensor], tokens: int, spans: int
) -> RecurrentMetadata:
    return RecurrentMetadata(
        starts=tensors["starts"][: spans + 1],
        sources=tensors["sources"][:spans],
        saves=tensors["saves"][:tokens],
        logs=tensors["logs"][:tokens],
        replay_starts=tensors["replay_starts"][: spans + 1],
        replays=tensors["replays"],
    )


def copy_last_states(states: list[StateChunk], starts: np.ndarray, slots: Tensor) -> None:
    """A token saves to one slot, so a snapshot that falls on the target's token is copied."""
    for at, state in enumerate(states):
        for count, slot in state.snapshots:
            if count == starts[at + 1] - starts[at] - len(state.logs):
                slots[slot].copy_(slots[state.target])
