"""What a step's spans do with recurrent state, as the tensors of a `Walk`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from ...kernels.recurrent import Walk
from ..engine.step import Decodes, Span, StateSpan
from ..protocol.card import Capacity
from .staging import Staging


def walk_counts(capacity: Capacity) -> dict[str, int]:
    tokens, spans, rows = capacity.step_tokens, capacity.sequences, max(1, capacity.log_rows)
    counts = {"sources": spans, "replay_starts": spans + 1, "saves": tokens, "logs": tokens}
    return counts | {"replays": rows}


def state_spans(decodes: Decodes, spans: Sequence[Span]) -> list[StateSpan]:
    return [*decodes.states, *[span.state for span in spans if span.state]]


def fill_walk(staging: Staging, states: list[StateSpan], starts: np.ndarray, tokens: int) -> None:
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


def walk_of(tensors: Mapping[str, Tensor], tokens: int, spans: int) -> Walk:
    return Walk(
        starts=tensors["starts"][: spans + 1],
        sources=tensors["sources"][:spans],
        saves=tensors["saves"][:tokens],
        logs=tensors["logs"][:tokens],
        replay_starts=tensors["replay_starts"][: spans + 1],
        replays=tensors["replays"],
    )


def copy_last_states(states: list[StateSpan], starts: np.ndarray, slots: Tensor) -> None:
    """A token saves to one slot, so a snapshot that falls on the target's token is copied."""
    for at, state in enumerate(states):
        for count, slot in state.snapshots:
            if count == starts[at + 1] - starts[at] - len(state.logs):
                slots[slot].copy_(slots[state.target])
