"""The blocks of sequences whose drafts are verified while the next step is already planned.

The host then knows only that a row has advanced by at least one token and at most by all of its
drafts. It reserves blocks for the most, and the device works out the row's true position.
"""

from ..sequence import Sequence
from .plan import StepPlan
from .scheduler import Scheduler


def reserve_slots(scheduler: Scheduler, sequence: Sequence, count: int) -> int:
    """Make up to `count` slots after the sequence's last token writable, and return how many are.

    These slots may be kept over several steps, so every row is left the blocks for its next token.
    """
    table, start = sequence.table, sequence.longest
    if start + count > table.writable:
        blocks = -(-(start + count - table.writable) // table.block_size)
        fits = scheduler.pool.available >= (blocks + len(scheduler.decoding)) * len(table.groups)
        if fits and table.reserve(start, start + count, []):
            scheduler.decoding.refresh(sequence)
    return min(count, table.writable - start)


def reserve_drafts(scheduler: Scheduler, plan: StepPlan, sequence: Sequence, drafts: int) -> int:
    """Reserve KV for drafts, and for the token that follows if all are accepted.

    Return how many drafts fit.
    """
    drafts = sequence.table.reserve_log(min(drafts, plan.budget))
    drafts = max(0, reserve_slots(scheduler, sequence, drafts + 1) - 1)
    plan.budget -= drafts
    return drafts


def settle(scheduler: Scheduler, sequence: Sequence) -> None:
    """Advance a sequence past its accepted drafts. It keeps the blocks that a later step writes."""
    seq_group, table = sequence.seq_group, sequence.table
    if not seq_group.running:
        return  # it was preempted while its drafts were verified
    sequence.computed = len(sequence.tokens) - 1
    if sequence.computed >= table.commit_at:
        hashes = seq_group.hasher.extend(sequence.hashes, sequence.tokens)
        table.commit(sequence.computed, hashes, keep_spare=True)
    scheduler.decoding.refresh(sequence)
