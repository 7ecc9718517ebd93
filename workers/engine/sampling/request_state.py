"""What sampling and beam search have in common: they turn a request's draws into its output."""

from abc import ABC, abstractmethod
from hashlib import blake2b
from time import monotonic

from ...common.protocol.outputs import Delta, Output, Prefill, TokenLogprobs
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, SequenceGroup
from ..step import PromptLogprobsRequest, SamplerParams, SamplingRequest
from .sample import Sample
from .vocabulary import Vocabulary

_LOWEST_TEMPERATURE = 1e-5  # below this, dividing by it overflows and the answer is greedy anyway


def noise_key(seed: int, sample: int) -> int:
    digest = blake2b(f"{seed}/{sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class RequestState(ABC):
    """A request from its arrival to its last output."""

    def __init__(self, seq_group: SequenceGroup, vocabulary: Vocabulary) -> None:
        self.seq_group, self.request, self.vocabulary = seq_group, seq_group.request, vocabulary
        self.samples: dict[Sequence, Sample] = {}  # beams are none
        self.closed = False
        self.output = Output(self.request.id)
        self.draws = self.request.stops.max_tokens > 0
        self.scoring = self.request.prompt_logprobs and len(self.request.prompt) > 1
        self._scores: list[TokenLogprobs] = []
        self._arrived = monotonic()
        self._announced = False
        if self.scoring:
            seq_group.reusable_tokens = 0

    @abstractmethod
    def draw(self, sequence: Sequence, span: int, drafts: list[int]) -> SamplingRequest: ...

    @abstractmethod
    def commit(
        self,
        scheduler: Scheduler,
        sequence: Sequence,
        tokens: list[int],
        logprobs: list[TokenLogprobs] | None,
    ) -> None:
        """Take what a sequence drew: extend, fork or free sequences, and add to `output`.

        A span with drafts, or of a sequence that is not among `samples`, has not been advanced.
        """

    def close(self) -> None:
        """Ignore whatever is still being drawn."""
        self.closed = True
        for sample in self.samples.values():
            sample.plain = False

    def finish_empty(self, scheduler: Scheduler) -> None:
        """End a request for no tokens, once its prompt is computed."""
        logprobs = self.request.logprobs is not None
        self.output.deltas += [
            Delta(index, [], "", [] if logprobs else None, "length")
            for index in range(self.request.n)
        ]
        scheduler.branch(self.seq_group, [])

    def scoring_of(self, start: int, end: int, span: int) -> PromptLogprobsRequest | None:
        """The part of a span whose next prompt tokens are not scored yet."""
        first = len(self._scores)
        targets = list(self.request.prompt[first + 1 : end + 1])
        asked = self.request.prompt_alternatives
        count = self._alternatives() if asked is None else min(asked, self.vocabulary.size)
        return PromptLogprobsRequest(span, first - start, targets, count) if targets else None

    def add_scores(self, scores: list[TokenLogprobs]) -> None:
        self._scores += scores
        self.scoring = len(self._scores) < len(self.request.prompt) - 1
        self.seq_group.reusable_tokens = len(self._scores) if self.scoring else None

    @property
    def has_output(self) -> bool:
        return bool(self.output.deltas or self.output.error) or not self._announced

    def take_output(self) -> Output:
        output, self.output = self.output, Output(self.request.id)
        output.finished = not self.seq_group.sequences or output.error is not None
        if not self._announced:
            self._announced = True
            output.prefill = Prefill(
                cached_tokens=self.seq_group.cached_tokens or 0,
                queue_s=max(
                    0.0, self.seq_group.admitted_at - self._arrived - self.seq_group.load_s
                ),
                load_s=self.seq_group.load_s,
                logprobs=self._scores if self.request.prompt_logprobs else None,
            )
        return output

    def _alternatives(self) -> int:
        asked = self.request.logprobs
        return -1 if asked is None else min(asked, self.vocabulary.size)

    def _draw_params(self, sample: int) -> SamplerParams:
        request, prompt = self.request, len(self.request.prompt)
        temperature = request.sampling.temperatures[sample]
        return SamplerParams(
            sampling=request.sampling,
            temperature=temperature if temperature >= _LOWEST_TEMPERATURE else 0.0,
            key=noise_key(request.sampling.seed, sample),
            prompt_length=prompt,
            min_length=prompt + request.stops.min_tokens,
            max_length=prompt + request.stops.max_tokens,
            stop_tokens=request.stops.token_ids,
            logprobs=self._alternatives(),
        )
