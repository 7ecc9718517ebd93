"""What the scheduler knows of a request: its tokens, and how many of them have valid KV."""

from array import array
from collections.abc import Iterable

from ..cache.recurrent import ANSWER_SNAPSHOTS, RecurrentTable, StateChunk
from ..cache.table import BlockTable
from ..common.protocol.hashing import BlockHasher
from ..common.protocol.requests import Request
from ..common.protocol.worker_info import Capacity
from .mask_meter import MaskMeter
from .runner import Resources


class Sequence:
    """The prompt and the output so far of one sample or beam."""

    __slots__ = (
        "computed",
        "hashes",
        "mask_meter",
        "row",
        "seq_group",
        "table",
        "tokens",
        "unsettled",
    )

    table: BlockTable  # set by the scheduler

    def __init__(
        self, seq_group: "SequenceGroup", tokens: Iterable[int], hashes: list[bytes]
    ) -> None:
        self.seq_group = seq_group
        self.tokens = array("i", tokens)
        self.hashes = hashes  # of the leading full blocks of `tokens`
        # How many tokens have KV. A step that is only queued counts, as later ones run after it.
        self.computed = 0
        self.unsettled = 0  # drafts of a step in flight, of which `computed` counts none yet
        self.row: int | None = None  # in the `DecodingBatch`
        self.mask_meter: MaskMeter | None = None  # if the sequence has a grammar

    @property
    def longest(self) -> int:
        """The most tokens that the sequence can have once the steps in flight are committed."""
        return max(len(self.tokens), self.computed + self.unsettled + 1)

    def feed_state(
        self, table: BlockTable, start: int, num_tokens: int, pending_tokens: int = 0
    ) -> StateChunk:
        """Return what feeding `num_tokens` from position `start` does with the recurrent state.

        Fed tokens beyond the end of the sequence are drafts. The sequence is taken to include
        `pending_tokens` more, which a step in flight is still sampling.
        """
        assert isinstance(table, RecurrentTable)
        if self.unsettled:
            return table.feed_unsettled(start, self.unsettled, num_tokens - 1)
        certain = max(0, min(num_tokens, len(self.tokens) + pending_tokens - start))
        if len(self.hashes) < len(self.tokens) // table.block_size:
            self.seq_group.hasher.extend(self.hashes, self.tokens)
        recent_start = len(self.tokens) - ANSWER_SNAPSHOTS * table.block_size
        answer_start = max(len(self.seq_group.request.prompt), recent_start)
        return table.feed(start, certain, num_tokens - certain, self.hashes, answer_start)


class SequenceGroup:
    """A request's unfinished sequences. They are admitted, preempted and resumed together."""

    def __init__(
        self, request: Request, hasher: BlockHasher, resources: Resources | None = None
    ) -> None:
        self.request = request
        self.hasher = hasher
        self.prompt_hashes = hasher.extend([], request.prompt)
        self.sequences: list[Sequence] = []
        self.resources = resources
        self.adapter = request.adapter.digest if request.adapter else None
        self.images = resources.images if resources else None

        self.running = False
        self.decoding = False  # whether all sequences have decoding rows, and so need no planning
        self.fork_at: int | None = None  # only the first sequence is computed up to this position
        self.reusable_tokens: int | None = None  # a limit on the prefix cache hit

        self.arrival = 0  # the request's serial number in its scheduler
        self.expected_tokens = 0  # the cache hit that a waiting request is expected to get
        self.passed_tokens = 0  # tokens of its tenant's later prompts that have gone ahead of it
        self.preempted_at = 0  # the most `computed_tokens` that a preemption has cost it

        # These are set at the first admission, and reported with the first output.
        self.cached_tokens: int | None = None
        self.admitted_at = 0.0  # by `time.monotonic`
        self.load_s = 0.0  # time spent loading KV from a tier or a peer

    def add_sequence(self, output: Iterable[int] = ()) -> Sequence:
        """Add a sequence of the prompt and `output`. Call this before the request is scheduled."""
        sequence = Sequence(self, self.request.prompt, self.prompt_hashes[:])
        sequence.tokens.extend(output)
        self.sequences.append(sequence)
        return sequence

    def computing(self) -> list[Sequence]:
        """Return the sequences that a step may feed: only the first, until the others fork."""
        return self.sequences if self.fork_at is None else self.sequences[:1]

    def rotary_shift(self, position: int) -> int:
        """Return how far the images that end by `position` move its rotary position."""
        media = self.request.media
        return sum(each.rotary_shift for each in media if each.offset + each.length <= position)

    def chunk_end(self, start: int, end: int, limit: int) -> int:
        """Return where a chunk `start:end` should end, so that it cuts no two-way image.

        The chunk stops before such an image. If it begins with the image, it takes all of it, or
        nothing if that would pass `limit`. A cache hit may end inside the image, since the cached
        part was computed with the rest in view.
        """
        for image in self.request.media:
            image_end = image.offset + image.length
            if image.two_way and image.offset < end < image_end and start < end:
                if start < image.offset:
                    return image.offset
                return image_end if image_end <= limit else start
        return end

    def is_prefilling(self) -> bool:
        return any(len(each.tokens) - each.computed > 1 for each in self.computing())

    def unfed_tokens(self) -> int:
        """Return how many tokens remain to compute. For a waiting request, it is an estimate."""
        first = self.sequences[0]
        computed = first.computed if self.running else self.expected_tokens
        if len(self.sequences) == 1:
            return len(first.tokens) - computed
        if self.running and self.fork_at is None:
            return sum([len(each.tokens) - each.computed for each in self.sequences])
        return max(0, len(first.tokens) - 1 - computed) + len(self.sequences)

    def computed_tokens(self) -> int:
        """Return how far the most advanced sequence has been computed."""
        return max([each.computed for each in self.sequences], default=0)

    def blocks_needed(self, capacity: Capacity) -> int:
        """Return how many blocks the request's tokens so far take."""
        prompt_length = len(self.request.prompt)
        longest = max(len(each.tokens) for each in self.sequences)
        return capacity.blocks_needed(prompt_length, longest - prompt_length, len(self.sequences))

    def shared_length(self) -> int:
        """Return how many leading tokens all sequences share, leaving each one at least to feed."""
        if len(self.sequences) == 1:
            return len(self.sequences[0].tokens) - 1
        heads = [sequence.tokens[:-1] for sequence in self.sequences]
        low, high = min(heads), max(heads)  # all share what the first and last in order share
        shared = min(len(self.request.prompt), len(low))
        while shared < len(low) and low[shared] == high[shared]:
            shared += 1
        return shared

    def reusable_hashes(self, block_size: int) -> list[bytes]:
        """Return the hashes of the leading blocks that may come from the prefix cache."""
        first = self.sequences[0]
        num_tokens = self.shared_length()
        if self.reusable_tokens is not None:
            num_tokens = min(num_tokens, self.reusable_tokens)
        hashes = self.hasher.extend(first.hashes, first.tokens)
        return hashes[: num_tokens // block_size]
