"""What the scheduler knows of a request: tokens, and how many of them have valid KV."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..cache.recurrent import ANSWER_SNAPSHOTS, RecurrentTable, StateChunk
from ..cache.table import BlockTable
from ..common.protocol.hashing import BlockHasher
from ..common.protocol.requests import Request
from ..common.protocol.worker_info import Capacity
from .runner import Resources

if TYPE_CHECKING:
    from .scheduler.mask_budget import MaskMeter


class Sequence:
    __slots__ = ("computed", "hashes", "mask_meter", "row", "seq_group", "table", "tokens")

    table: BlockTable  # given by the scheduler

    def __init__(
        self, seq_group: "SequenceGroup", tokens: Iterable[int], hashes: list[bytes]
    ) -> None:
        self.seq_group = seq_group
        self.tokens = array("i", tokens)
        self.hashes = hashes  # of the leading full blocks of `tokens`
        self.computed = 0  # a step that is only queued counts: later ones run after it
        self.row: int | None = None  # in the `DecodingBatch`
        self.mask_meter: MaskMeter | None = None  # if it has a grammar

    def feed_state(self, table: BlockTable, start: int, fed: int, unknown: int = 0) -> StateChunk:
        """For a span of `fed` tokens, of which those beyond the sequence's own are drafts.

        Its own include `unknown` ones after `tokens`, which are still being drawn.
        """
        assert isinstance(table, RecurrentTable)
        count = max(0, min(fed, len(self.tokens) + unknown - start))
        if len(self.hashes) < len(self.tokens) // table.block_size:
            self.seq_group.hasher.extend(self.hashes, self.tokens)
        recent = len(self.tokens) - ANSWER_SNAPSHOTS * table.block_size
        answer_start = max(len(self.seq_group.request.prompt), recent)
        return table.feed(start, count, fed - count, self.hashes, answer_start)


class SequenceGroup:
    """A request's live sequences. They are admitted, preempted and resumed together."""

    def __init__(
        self, request: Request, hasher: BlockHasher, resources: Resources | None = None
    ) -> None:
        self.request = request
        self.hasher = hasher
        self.prompt_hashes = hasher.extend([], request.prompt)
        self.sequences: list[Sequence] = []
        self.decoding = False  # all its sequences have rows, and so need no planning
        self.resources = resources
        self.adapter = request.adapter.digest if request.adapter else None
        self.images = resources.images if resources else None
        self.trunk: int | None = None  # the first sequence computes this far alone, then all fork
        self.reusable_tokens: int | None = None  # a limit on cache hits
        self.cached_tokens: int | None = None  # found at first admission
        self.admitted_at = 0.0  # first, by `time.monotonic`
        self.load_s = 0.0  # until then, in loads from a tier or a peer
        self.expected_tokens = 0  # found when it was last tried, or last joined the queue
        self.arrival = 0  # its number among the scheduler's requests
        self.running = False
        self.passed_tokens = 0  # that its tenant's later prompts have had ahead of it
        self.preempted_at = 0  # the most `computed_tokens` that it has lost

    def add_sequence(self, output: Iterable[int] = ()) -> Sequence:
        """A sequence of the prompt and `output`. Call this before the request is scheduled."""
        sequence = Sequence(self, self.request.prompt, self.prompt_hashes[:])
        sequence.tokens.extend(output)
        self.sequences.append(sequence)
        return sequence

    def computing(self) -> list[Sequence]:
        """The sequences that a step may feed: only the first until the trunk has forked."""
        return self.sequences if self.trunk is None else self.sequences[:1]

    def is_prefilling(self) -> bool:
        return any(len(each.tokens) - each.computed > 1 for each in self.computing())

    def unfed_tokens(self) -> int:
        first = self.sequences[0]
        if len(self.sequences) == 1:
            return len(first.tokens) - (first.computed if self.running else self.expected_tokens)
        if self.running and self.trunk is None:
            return sum([len(each.tokens) - each.computed for each in self.sequences])
        done = first.computed if self.running else self.expected_tokens
        return max(0, len(first.tokens) - 1 - done) + len(self.sequences)

    def computed_tokens(self) -> int:
        return max([each.computed for each in self.sequences], default=0)

    def blocks_needed(self, capacity: Capacity) -> int:
        """For its tokens so far."""
        prompt, longest = len(self.request.prompt), max(len(each.tokens) for each in self.sequences)
        return capacity.blocks_needed(prompt, longest - prompt, len(self.sequences))

    def shared_length(self) -> int:
        """How many tokens all sequences have in common, leaving each at least one to feed."""
        if len(self.sequences) == 1:
            return len(self.sequences[0].tokens) - 1
        heads = [sequence.tokens[:-1] for sequence in self.sequences]
        low, high = min(heads), max(heads)  # what these two share, all share
        shared = min(len(self.request.prompt), len(low))
        while shared < len(low) and low[shared] == high[shared]:
            shared += 1
        return shared
