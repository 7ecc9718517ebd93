"""What a worker tells the routers about itself."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

from .errors import InvalidRequest
from .hashing import CacheIdentity, WorkerIdentity
from .requests import Request
from .version import FrontendVersion, ModelVersion


@dataclass(frozen=True, slots=True)
class Capacity:
    """A worker's limits, which are also the most that one request can use."""

    context_tokens: int
    sequences: int
    step_tokens: int
    blocks: int
    block_size: int
    windows: tuple[int | None, ...] = (None,)  # one for each cache group
    states: int = 0  # slots of recurrent state; none if the model has no recurrent layers
    log_rows: int = 0  # drafts whose effect on recurrent state can be pending at once

    def states_needed(self, num_sequences: int) -> int:
        """Return how many slots of recurrent state a request can need at once.

        A fork reads its parent's state while it writes its own, which takes extra slots.
        """
        return num_sequences + num_sequences // 2 if self.states else 0

    def blocks_needed(self, prompt_tokens: int, new_tokens: int, num_sequences: int) -> int:
        """Return how many blocks a request can need at once, over all cache groups."""
        size = self.block_size
        shared = (prompt_tokens - 1) // size
        per_sequence = -(-(prompt_tokens + new_tokens) // size) - shared
        full = shared + num_sequences * per_sequence
        total = 0
        for window in self.windows:
            if window is None:
                total += full
            else:  # A sequence holds its window, one step's tokens and a margin for part blocks.
                total += min(full, num_sequences * ((window + self.step_tokens) // size + 3))
        return total

    def max_new_tokens(self, prompt_tokens: int, num_sequences: int) -> int:
        """Return the largest `max_tokens` that fits, or -1 if the prompt itself does not."""
        lengths = range(self.context_tokens - prompt_tokens + 1)
        fitting = bisect_right(
            lengths,
            self.blocks,
            key=lambda new: self.blocks_needed(prompt_tokens, new, num_sequences),
        )
        return fitting - 1

    def check(self, request: Request) -> None:
        """Raise `InvalidRequest` if the request would not fit even an otherwise idle worker."""
        prompt = len(request.prompt)
        new = request.stops.max_tokens
        num_sequences = request.num_sequences
        if prompt == 0:
            raise InvalidRequest("The prompt is empty; it needs at least one token.", "prompt")
        if prompt + new > self.context_tokens:
            raise InvalidRequest(
                f"The prompt has {prompt} tokens and max_tokens is {new}, but the model's maximum "
                f"context length is {self.context_tokens} tokens.",
                "max_tokens" if prompt < self.context_tokens else "prompt",
            )
        field = "beam_width" if request.beams else "n"
        if num_sequences > self.sequences:
            raise InvalidRequest(
                f"{field} is {num_sequences}, but a worker runs at most "
                f"{self.sequences} sequences.",
                field,
            )
        needed = self.states_needed(num_sequences)
        if needed > self.states:
            raise InvalidRequest(
                f"{field} is {num_sequences}, which needs {needed} recurrent states, but a worker "
                f"has room for {self.states}.",
                field,
            )
        needed = self.blocks_needed(prompt, new, num_sequences)
        if needed > self.blocks:
            raise InvalidRequest(
                f"A prompt of {prompt} tokens with {field} {num_sequences} and max_tokens {new} "
                f"needs {needed} blocks of KV cache, but a worker has {self.blocks}.",
                "max_tokens",
            )


@dataclass(frozen=True, slots=True)
class TableTargets:
    """A model's input embeddings and output layer, each `[vocabulary, hidden size]`."""

    embeddings: str  # the name of the input's module, such as "embed_tokens"
    vocabulary: int
    hidden_size: int
    tied: bool
    spare_tokens: int = 0  # how many tokens an adapter may add after the model's `vocabulary`


@dataclass(frozen=True, slots=True)
class LoraTargets:
    """What a model's adapters may change."""

    # Each layer maps names such as "self_attn.q_proj" to that module's input and output sizes.
    layers: tuple[Mapping[str, tuple[int, int]], ...]
    max_rank: int
    tables: TableTargets | None = None


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """The facts about a generating worker that only a weight update can change."""

    identity: CacheIdentity
    capacity: Capacity
    vocabulary: int
    backend: str
    lora: LoraTargets | None = None
    worker_identity: WorkerIdentity | None = None
    version: ModelVersion | None = None  # None only for an engine that runs no checkpoint
    source: str = ""  # the model and revision in its config
    weights_id: str = ""  # of the update that gave it its weights, if any did
    weights_name: str = ""  # the trainer's name for that update

    @property
    def weight_version(self) -> str:
        """The trainer's name for the weights, or else the model's version."""
        return self.weights_name or (self.version.id if self.version else "")

    def matches(self, frontend: FrontendVersion | None) -> bool:
        """Whether tokens mean the same to this worker as to a front end of that version."""
        return frontend is None or self.version is None or self.version.frontend == frontend
