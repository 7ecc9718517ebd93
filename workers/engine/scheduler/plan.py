"""What the scheduler has decided for one step."""

from dataclasses import dataclass, field

from ..sequence import Sequence, SequenceGroup


@dataclass(slots=True)
class StepPlan:
    """Feed `counts[i]` tokens of `sequences[i]`, from its `computed` on, after the copies.

    The rows of the decoding batch are fed too, and are not among `sequences`.
    """

    budget: int  # tokens that the step could still take
    decodes: int = 0  # rows of the decoding batch
    sequences: list[Sequence] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    needs_images: SequenceGroup | None = None  # the first that waits for image features
    sitting_out: frozenset[Sequence] = frozenset()  # their tenants are over the mask budget

    def add(self, seq_group: SequenceGroup, tokens: int) -> bool:
        """Add at most so many tokens of a request. If blocks run out, only its copies stay."""
        trunk, planned, tokens = seq_group.trunk, len(self.counts), min(tokens, self.budget)
        for sequence in seq_group.computing():
            start, table = sequence.computed, sequence.table
            end = min(trunk or len(sequence.tokens), start + tokens)
            if end == start or sequence.row is not None or sequence in self.sitting_out:
                continue
            if end > table.writable and not table.reserve(start, end, self.copies):
                self.budget += sum(self.counts[planned:])
                del self.sequences[planned:], self.counts[planned:]
                return False
            self.sequences.append(sequence)
            self.counts.append(end - start)
            self.budget -= end - start
            tokens -= end - start
        return True

    def drop(self, seq_group: SequenceGroup) -> None:
        """Call before the request gives up its blocks."""
        if self.copies:
            tables = [blocks for each in seq_group.sequences for blocks in each.table.groups]
            own = {block for blocks in tables for block in blocks}
            self.copies[:] = [copy for copy in self.copies if copy[1] not in own]
        for at in reversed(range(len(self.sequences))):
            if self.sequences[at].seq_group is seq_group:
                del self.sequences[at]
                self.budget += self.counts.pop(at)
        rows = sum([each.row is not None for each in seq_group.sequences])
        self.decodes, self.budget = self.decodes - rows, self.budget + rows
