"""Parallel sampling: `n` independent answers, usually one, that share one prefill."""

from ...common.executors import raise_if_cancelled
from ...common.protocol.requests import Progress
from ..sequence import Sequence, SequenceGroup
from ..step import SamplingRequest
from .bans import TokenFilter
from .grammar import GrammarMatcher
from .request_state import RequestState
from .sample import Sample, ends_in_reasoning
from .stops import StopChecker
from .vocabulary import Vocabulary


class ParallelSampling(RequestState):
    """Has a `Sample` for each unfinished answer. A resumed request starts with their tokens."""

    def __init__(
        self, seq_group: SequenceGroup, vocabulary: Vocabulary, grammar: GrammarMatcher | None
    ) -> None:
        super().__init__(seq_group, vocabulary)
        request = seq_group.request
        bans = request.bans
        matcher = TokenFilter(bans, vocabulary.num_logits, grammar) if bans else grammar
        decode = vocabulary.decoder(request.shown_ids)
        stop_checkers = [StopChecker(request.stops, decode, request.prompt)]
        stop_checkers += [stop_checkers[0].fork() for _ in range(request.n - 1)]
        markers = vocabulary.reasoning
        reasoning = ends_in_reasoning(request.prompt, markers) if markers else False
        for index, progress in enumerate(request.resume or [Progress()] * request.n):
            raise_if_cancelled()
            if progress.finished:
                continue
            sequence = seq_group.add_sequence()
            sample = self.samples[sequence] = Sample(
                index,
                sequence,
                self._sampler_params(index),
                vocabulary,
                matcher.fork() if matcher else None,
                stop_checkers[index],
                reasoning,
            )
            if progress.token_ids:
                sample.resume(list(progress.token_ids))

    def sampling_request(
        self, sequence: Sequence, chunk_index: int, drafts: list[int]
    ) -> SamplingRequest:
        sample = self.samples[sequence]
        constraint = sample.constraint(drafts)
        return SamplingRequest(
            chunk_index,
            sample.params,
            len(drafts),
            constraint.history,
            constraint.masks,
            refuses_drafts=sample.reasoning,
        )
