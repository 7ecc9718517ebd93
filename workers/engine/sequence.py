"""What the scheduler knows of a request: tokens, and how many of them have valid KV."""

from array import array
from collections.abc import Iterable
from os.path import commonprefix

from ..cache.table import BlockTable
from ..protocol.hashing import BlockHasher
from ..protocol.requests import Request


class Sequence:
    __slots__ = ("computed", "hashes", "job", "table", "tokens")

    table: BlockTable  # given by the scheduler

    def __init__(self, job: "Job", tokens: Iterable[int], hashes: list[bytes]) -> None:
        self.job = job
        self.tokens = array("i", tokens)
        self.hashes = hashes  # of the leading full blocks of `tokens`
        self.computed = 0


class Job:
    """A request's live sequences. They are admitted, preempted and resumed together."""

    def __init__(self, request: Request, hasher: BlockHasher) -> None:
        self.request = request
        self.hasher = hasher
        self.prompt_hashes = hasher.extend([], request.prompt)
        self.sequences: list[Sequence] = []
        self.trunk: int | None = None  # the first sequence computes this far alone, then all fork
        self.reusable_tokens: int | None = None  # a limit on cache hits
        self.cached_tokens: int | None = None  # found at first admission
        self.expected_tokens = 0  # found when it last joined the queue

    def add_sequence(self, output: Iterable[int] = ()) -> Sequence:
        """A sequence of the prompt and `output`. Call this before the job is scheduled."""
        sequence = Sequence(self, self.request.prompt, self.prompt_hashes[:])
        sequence.tokens.extend(output)
        self.sequences.append(sequence)
        return sequence

    def shared_length(self) -> int:
        """How many tokens all sequences have in common, leaving each at least one to feed."""
        heads = [sequence.tokens[:-1].tobytes() for sequence in self.sequences]
        return len(heads[0] if len(heads) == 1 else commonprefix(heads)) // 4
