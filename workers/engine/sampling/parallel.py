"""Sampling: `n` independent answers that share one prefill."""

from ...common.executors import raise_if_cancelled
from ...common.protocol.errors import InvalidRequest
from ...common.protocol.outputs import Delta, TokenLogprobs
from ...common.protocol.requests import Progress
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, SequenceGroup
from ..step import SamplingRequest
from .bans import TokenFilter
from .grammar import GrammarMatcher
from .request_state import RequestState
from .sample import Sample, ends_in_reasoning
from .stops import StopChecker
from .vocabulary import Vocabulary


class ParallelSampling(RequestState):
    def __init__(
        self, seq_group: SequenceGroup, vocabulary: Vocabulary, grammar: GrammarMatcher | None
    ) -> None:
        super().__init__(seq_group, vocabulary)
        request = seq_group.request
        rules = TokenFilter(request.bans, vocabulary.size, grammar) if request.bans else grammar
        start = StopChecker(request.stops, vocabulary.decoder(request.shown_ids), request.prompt)
        stop_checkers = [start, *(start.fork() for _ in range(request.n - 1))]
        markers = vocabulary.reasoning
        reasoning = ends_in_reasoning(request.prompt, markers, False) if markers else False
        for index, progress in enumerate(request.resume or [Progress()] * request.n):
            raise_if_cancelled()
            if not progress.finished:
                sequence = seq_group.add_sequence(progress.token_ids)
                params, own_rules = self._draw_params(index), rules and rules.fork()
                self.samples[sequence] = Sample(
                    index, sequence, params, vocabulary, own_rules, stop_checkers[index], reasoning
                )

    def draw(self, sequence: Sequence, span: int, drafts: list[int]) -> SamplingRequest:
        sample = self.samples[sequence]
        sample.verifying, constraint = bool(drafts), sample.constraint(drafts)
        history, masks = constraint.history, constraint.masks
        return SamplingRequest(span, sample.params, len(drafts), history, masks, sample.reasoning)

    def commit(
        self,
        scheduler: Scheduler,
        sequence: Sequence,
        tokens: list[int],
        logprobs: list[TokenLogprobs] | None,
    ) -> None:
        sample = self.samples[sequence]
        if not tokens:
            if sample.grammar:
                sample.grammar.check()
            raise InvalidRequest(
                "No token can follow: min_tokens, banned tokens and the output format exclude them "
                "all, or the model's logits are not finite."
            )
        text = sample.read(tokens)
        sequence.tokens.extend(tokens)
        if sample.verifying:
            sample.verifying = False
            scheduler.advance(sequence, len(sequence.tokens) - 1)
        reason = sample.stop_checker.finish_reason
        self.output.deltas.append(
            Delta(sample.index, tokens, text, logprobs and logprobs[: len(tokens)], reason)
        )
        if reason:
            scheduler.free(sequence)
        else:
            sample.allow_streaming()
