"""Sampling: `n` independent answers that share one prefill."""

from ...protocol.errors import InvalidRequest
from ...protocol.outputs import Delta, TokenLogprobs
from ...protocol.requests import Progress
from ...readers.lanes import checkpoint
from ..scheduler import Scheduler
from ..sequence import Sequence, SequenceGroup
from ..step import Draw
from .bans import TokenFilter
from .base import Search
from .grammar import Grammar
from .sample import Sample, ends_in_reasoning
from .stops import StopChecker
from .vocabulary import Vocabulary


class ParallelSampling(Search):
    def __init__(
        self, seq_group: SequenceGroup, vocabulary: Vocabulary, grammar: Grammar | None
    ) -> None:
        super().__init__(seq_group, vocabulary)
        request = seq_group.request
        rules = TokenFilter(request.bans, vocabulary.size, grammar) if request.bans else grammar
        start = StopChecker(request.stops, vocabulary.decoder(request.shown_ids), request.prompt)
        stop_checkers = [start, *(start.fork() for _ in range(request.n - 1))]
        markers = vocabulary.reasoning
        reasoning = ends_in_reasoning(request.prompt, markers, False) if markers else False
        for index, progress in enumerate(request.resume or [Progress()] * request.n):
            checkpoint()
            if not progress.finished:
                sequence = seq_group.add_sequence(progress.token_ids)
                params, own_rules = self._draw_params(index), rules and rules.fork()
                self.samples[sequence] = Sample(
                    index, sequence, params, vocabulary, own_rules, stop_checkers[index], reasoning
                )

    def draw(self, sequence: Sequence, span: int, drafts: list[int]) -> Draw:
        sample = self.samples[sequence]
        sample.verifying, constraint = bool(drafts), sample.constraint(drafts)
        history, masks = constraint.history, constraint.masks
        return Draw(span, sample.params, len(drafts), history, masks, sample.reasoning)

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
