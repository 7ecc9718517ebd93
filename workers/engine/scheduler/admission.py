"""The rules for starting a waiting request: in which order, when it is ready, and if it fits.

An admission policy orders one tenant's prompts. It gets those that are waiting or partly computed,
oldest first, and the token budget of a step. It changes none, and returns each once. The scheduler
reads only as many as the step can take.

A `Gate` can tell the scheduler "not yet" about a request, which then lets later requests pass.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Protocol

from ...cache.tiers.tiers import Tiers
from ...common.protocol.worker_info import Capacity
from ..sequence import SequenceGroup

AdmissionPolicy = Callable[[Sequence[SequenceGroup], int], Iterable[SequenceGroup]]


def shortest_first(prefills: Sequence[SequenceGroup], step_tokens: int) -> Iterable[SequenceGroup]:
    """Order prompts by priority, and then by their uncached tokens.

    So that a long prompt does not starve, it goes ahead of shorter ones once they have overtaken it
    by a full step of tokens. Lengths are compared in classes that grow by a factor of four, so that
    prompts of about one length keep their order.
    """

    def rank(seq_group: SequenceGroup) -> tuple[int, bool, int]:
        length_class = (16 * seq_group.unfed_tokens() // step_tokens).bit_length() // 2
        can_wait = seq_group.passed_tokens < step_tokens
        return seq_group.request.priority, can_wait, length_class

    return sorted(prefills, key=rank)


class SequenceBudget:
    """Counts the running sequences, so that neither batch rows nor recurrent states run short."""

    def __init__(self, capacity: Capacity) -> None:
        # A request counts with all the sequences that it asked for, even after some have finished.
        self.sequences = 0
        self._states = 0
        self._capacity = capacity

    def fits(self, sequences: int) -> bool:
        capacity = self._capacity
        return (
            self.sequences + sequences <= capacity.sequences
            and self._states + capacity.states_needed(sequences) <= capacity.states
        )

    def take(self, sequences: int) -> None:
        self.sequences += sequences
        self._states += self._capacity.states_needed(sequences)

    def give_back(self, sequences: int) -> None:
        self.sequences -= sequences
        self._states -= self._capacity.states_needed(sequences)


class Candidate:
    """A waiting request during one attempt to admit it."""

    def __init__(self, seq_group: SequenceGroup, block_size: int) -> None:
        self.seq_group = seq_group
        self.block_size = block_size
        # A gate that refuses sets one of these if the scheduler can shorten the wait.
        self.waits_for: SequenceGroup | None = None  # which is computing a block that this needs
        self.needs_images = False

    @cached_property
    def hashes(self) -> list[bytes]:
        """The hashes of the blocks that the request could reuse."""
        return self.seq_group.reusable_hashes(self.block_size)

    @cached_property
    def hit_blocks(self) -> int:
        """How many of those blocks the device has."""
        return self.seq_group.sequences[0].table.match(self.hashes)

    @property
    def hit_tokens(self) -> int:
        return self.hit_blocks * self.block_size


class Gate(Protocol):
    """Something that a request may have to wait for. A gate lasts for one step's admissions."""

    def is_ready(self, candidate: Candidate) -> bool:
        """Return false to keep the request waiting for this step."""


class AdapterGate:
    """Holds a request back until its LoRA adapter can have a slot.

    When a request finds no slot, the adapter that least recently gained a request is closed: later
    requests for that adapter wait too. Its running requests then finish and free its slot, so the
    wait ends however many requests arrive. The choice is made again in each step.
    """

    def __init__(self, num_slots: int, running: Iterable[SequenceGroup]) -> None:
        self._num_slots = num_slots
        self._in_use: dict[bytes, None] = {}  # the one that least recently gained a request first
        self._closed: bytes | None = None
        if num_slots:
            for seq_group in running:
                if seq_group.adapter:
                    self._use(seq_group.adapter)

    def is_ready(self, candidate: Candidate) -> bool:
        adapter = candidate.seq_group.adapter
        if adapter is None:
            return True
        if adapter not in self._in_use and len(self._in_use) >= self._num_slots:
            self._closed = next(iter(self._in_use), None)
            return False
        if adapter == self._closed:
            return False
        self._use(adapter)
        return True

    def _use(self, adapter: bytes) -> None:
        self._in_use.pop(adapter, None)
        self._in_use[adapter] = None


class TierLoadGate:
    """Holds a request back while its KV is loaded from host memory, a disk or a peer."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers

    def is_ready(self, candidate: Candidate) -> bool:
        seq_group, hit_blocks = candidate.seq_group, candidate.hit_blocks
        if self._tiers.must_wait_for_load(seq_group, candidate.hashes, hit_blocks):
            return False
        expected_blocks = self._tiers.expected_blocks(seq_group, hit_blocks)
        seq_group.expected_tokens = expected_blocks * candidate.block_size
        return True


class SharedPrefixGate:
    """Holds a request back while another computes a block that it could reuse."""

    def __init__(self, computing: Mapping[bytes | None, SequenceGroup]) -> None:
        self._computing = computing  # the running prefills, by the hash of their next block

    def is_ready(self, candidate: Candidate) -> bool:
        computing = self._computing
        missing = candidate.hashes[candidate.hit_blocks :]
        if not candidate.seq_group.sequences[0].table.awaits(missing, computing):
            return True
        candidate.waits_for = next(computing[each] for each in missing if each in computing)
        return False


class ImageGate:
    """Holds a request back until the images that its cache hit does not cover are encoded."""

    def is_ready(self, candidate: Candidate) -> bool:
        images = candidate.seq_group.images
        candidate.needs_images = images is not None and not images.ready(candidate.hit_tokens)
        return not candidate.needs_images
