"""What the scheduler has decided for one step."""

from dataclasses import dataclass, field

from ..sequence import Sequence, SequenceGroup


@dataclass(slots=True)
class StepPlan:
    """Copy some blocks, and then feed `counts[i]` tokens of `sequences[i]` from its `computed` on.

    The rows of the decoding batch are fed too, and are not among `sequences`.
    """

    budget: int  # how many more tokens the step could take
    decodes: int = 0  # rows of the decoding batch
    sequences: list[Sequence] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # without drafts
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target) blocks
    # The drafts to verify after a row or a chunk. A list is empty if no proposed draft was chosen.
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    # Whether the next step may be planned before this one's drafts are verified.
    drafts_overlap: bool = False
    head_drafted: list[Sequence] = field(default_factory=list)  # their drafts are placeholders
    head_s: float = 0.0  # how long the head should take to fill those
    needs_images: SequenceGroup | None = None  # the first request that waits for image features
    sitting_out: frozenset[Sequence] = frozenset()  # their tenants are over the mask budget
    # Whether an image did not fit in the token budget. An image whose tokens attend to each other
    # in both directions cannot be split between steps.
    image_put_off: bool = False

    def add(self, seq_group: SequenceGroup, max_tokens: int) -> bool:
        """Plan up to `max_tokens` of a request, and reserve their blocks.

        If blocks run out, return false and plan no tokens. Block copies that were added stay.
        """
        first_chunk = len(self.counts)
        tokens_left = min(max_tokens, self.budget)
        for sequence in seq_group.computing():
            start, table = sequence.computed, sequence.table
            end = min(seq_group.fork_at or len(sequence.tokens), start + tokens_left)
            if seq_group.request.media and end > start:
                end = seq_group.chunk_end(start, end, start + self.budget)
                self.image_put_off |= end == start
            if end == start or sequence.row is not None or sequence in self.sitting_out:
                continue
            if end > table.writable and not table.reserve(start, end, self.copies):
                self.budget += sum(self.counts[first_chunk:])
                del self.sequences[first_chunk:]
                del self.counts[first_chunk:]
                return False
            self.sequences.append(sequence)
            self.counts.append(end - start)
            self.budget -= end - start
            tokens_left -= end - start
        return True

    def drop(self, seq_group: SequenceGroup) -> None:
        """Take a request out of the plan. Call this before it gives up its blocks and rows."""
        if self.copies:
            tables = [blocks for each in seq_group.sequences for blocks in each.table.groups]
            its_blocks = {block for blocks in tables for block in blocks}
            self.copies[:] = [copy for copy in self.copies if copy[1] not in its_blocks]
        for index in reversed(range(len(self.sequences))):
            if self.sequences[index].seq_group is seq_group:
                del self.sequences[index]
                self.budget += self.counts.pop(index)
        rows = len([each for each in seq_group.sequences if each.row is not None])
        self.decodes -= rows
        self.budget += rows
