"""What a step's spans do with recurrent state, as the tensors of a `Walk`."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from ...kernels.recurrent import Walk
from ..engine.step import Span
from ..protocol.card import Capacity
from .staging import Staging


def walk_counts(capacity: Capacity) -> dict[str, int]:
    tokens, spans, rows = capacity.step_tokens, capacity.sequences, max(1, capacity.log_rows)
    counts = {"sources": spans, "replay_starts": spans + 1, "saves": tokens, "logs": tokens}
    return counts | {"replays": rows}


def fill_walk(staging: Staging, spans: Sequence[Span], starts: np.ndarray, tokens: int) -> None:
    """`starts` and `tokens` include the padding."""
    saves, logs = np.full((2, tokens), -1, np.int32)
    sources, replay_starts = np.full(len(starts) - 1, -1), np.zeros(len(starts), np.int32)
    replays: list[int] = []
    for at, (span, start) in enumerate(zip(spans, starts.tolist(), strict=False)):
        state = span.state
        assert state is not None
        sources[at], replay_starts[at + 1] = state.source, len(state.replays)
        replays += state.replays
        for count, slot in state.snapshots:
            saves[start + count - 1] = slot
        drafts_start = start + len(span.tokens) - len(state.logs)
        if drafts_start > start:
            saves[drafts_start - 1] = state.target
        if state.logs:
            logs[drafts_start : start + len(span.tokens)] = state.logs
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


def copy_last_states(spans: Sequence[Span], slots: Tensor) -> None:
    """A token saves to one slot, so a snapshot that falls on the target's token is copied."""
    for span in spans:
        assert span.state is not None
        for count, slot in span.state.snapshots:
            if count == len(span.tokens) - len(span.state.logs):
                slots[slot].copy_(slots[span.state.target])
