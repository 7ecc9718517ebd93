"""The state of a request in the engine, as far as parallel sampling and beam search share it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from hashlib import blake2b
from time import monotonic

from ...common.protocol.outputs import Delta, Output, Prefill, TokenLogprobs
from ..sequence import Sequence, SequenceGroup
from ..step import PromptLogprobsRequest, SamplerParams, SamplingRequest
from .sample import Sample
from .vocabulary import Vocabulary

Branch = Callable[[SequenceGroup, list[tuple[Sequence, list[int]]]], list[Sequence]]
"""`Scheduler.branch`, which extends, forks and frees a request's sequences."""

_LOWEST_TEMPERATURE = 1e-5  # below this, dividing by it overflows and the answer is greedy anyway


def noise_key(seed: int, sample: int) -> int:
    """Return the key of the sampling noise for one of a request's `n` samples."""
    digest = blake2b(f"{seed}/{sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class RequestState(ABC):
    """A request from its arrival to its last output."""

    def __init__(self, seq_group: SequenceGroup, vocabulary: Vocabulary) -> None:
        request = seq_group.request
        self.seq_group = seq_group
        self.request = request
        self.vocabulary = vocabulary
        self.samples: dict[Sequence, Sample] = {}  # empty in a beam search
        self.closed = False
        self.generates = request.stops.max_tokens > 0
        self.needs_prompt_logprobs = request.prompt_logprobs and len(request.prompt) > 1
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._prompt_logprobs_asked = 0  # includes those that steps in flight are computing
        self._arrived_at = monotonic()
        self._prefill_reported = False
        if self.needs_prompt_logprobs:
            seq_group.reusable_tokens = 0  # cached tokens have no logits

    @property
    def predictable(self) -> bool:
        """Whether each sequence goes on by one token, whichever token a step samples for it."""
        return self.generates and bool(self.samples)

    @abstractmethod
    def sampling_request(
        self, sequence: Sequence, chunk_index: int, drafts: list[int]
    ) -> SamplingRequest:
        """Return how to sample after a chunk that ends in the sequence's last token and drafts."""

    def close(self) -> None:
        """Ignore whatever steps in flight still sample for this request."""
        self.closed = True
        for sample in self.samples.values():
            sample.closed = True

    def finish_without_tokens(self, output: Output, branch: Branch) -> None:
        """End a request with `max_tokens` 0, once its prompt is computed."""
        for index in range(self.request.n):
            logprobs: list[TokenLogprobs] | None = None if self.request.logprobs is None else []
            output.deltas.append(Delta(index, [], "", logprobs, "length"))
        branch(self.seq_group, [])

    def prompt_logprobs_request(
        self, start: int, end: int, chunk_index: int
    ) -> PromptLogprobsRequest | None:
        """Ask for the missing prompt logprobs that the chunk `start:end` can give, if any."""
        first = self._prompt_logprobs_asked
        targets = list(self.request.prompt[first + 1 : end + 1])
        if not targets:
            return None
        self._prompt_logprobs_asked += len(targets)
        asked = self.request.prompt_alternatives
        count = self._num_alternatives() if asked is None else min(asked, self.vocabulary.size)
        return PromptLogprobsRequest(chunk_index, first - start, targets, count)

    def add_prompt_logprobs(self, logprobs: list[TokenLogprobs]) -> None:
        """Keep a chunk's prompt logprobs. After a preemption, its KV may come from the cache."""
        self._prompt_logprobs += logprobs
        known = len(self._prompt_logprobs)
        self.needs_prompt_logprobs = known < len(self.request.prompt) - 1
        self.seq_group.reusable_tokens = known if self.needs_prompt_logprobs else None

    def take_prefill_report(self) -> Prefill | None:
        """Return the report that goes with the request's first output, and None ever after."""
        if self._prefill_reported:
            return None
        self._prefill_reported = True
        seq_group = self.seq_group
        return Prefill(
            cached_tokens=seq_group.cached_tokens or 0,
            queue_s=max(0.0, seq_group.admitted_at - self._arrived_at - seq_group.load_s),
            load_s=seq_group.load_s,
            logprobs=self._prompt_logprobs if self.request.prompt_logprobs else None,
        )

    def _num_alternatives(self) -> int:
        """Return how many top logprobs to report for each token, or -1 for no logprobs."""
        asked = self.request.logprobs
        return -1 if asked is None else min(asked, self.vocabulary.size)

    def _sampler_params(self, sample: int) -> SamplerParams:
        request = self.request
        prompt_length = len(request.prompt)
        temperature = request.sampling.temperatures[sample]
        return SamplerParams(
            sampling=request.sampling,
            temperature=temperature if temperature >= _LOWEST_TEMPERATURE else 0.0,
            key=noise_key(request.sampling.seed, sample),
            prompt_length=prompt_length,
            min_length=prompt_length + request.stops.min_tokens,
            max_length=prompt_length + request.stops.max_tokens,
            stop_tokens=request.stops.token_ids,
            logprobs=self._num_alternatives(),
        )
