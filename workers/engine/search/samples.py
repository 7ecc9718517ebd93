"""Sampling: `n` independent answers that share one prefill."""

from collections.abc import Reversible
from dataclasses import dataclass

from ...protocol.errors import InvalidRequest
from ...protocol.outputs import Delta, TokenLogprobs
from ...protocol.requests import Progress
from ..scheduler import Scheduler
from ..sequence import Sequence, SequenceGroup
from ..step import Draw, DrawParams
from .bans import TokenFilter
from .base import Search, Vocabulary
from .grammar import Grammar
from .stops import StopChecker
from .thinking import ThinkingLimit


@dataclass(slots=True)
class _Sample:
    index: int
    params: DrawParams
    stop_checker: StopChecker
    grammar: Grammar | TokenFilter | None
    thinking: ThinkingLimit | None
    reasoning: bool = False


class ParallelSampling(Search):
    def __init__(
        self, seq_group: SequenceGroup, vocabulary: Vocabulary, grammar: Grammar | None
    ) -> None:
        super().__init__(seq_group, vocabulary)
        request = seq_group.request
        self._penalised = request.sampling.penalised
        self._samples: dict[Sequence, _Sample] = {}
        rules = TokenFilter(request.bans, vocabulary.size, grammar) if request.bans else grammar
        for index, progress in enumerate(request.resume or [Progress()] * request.n):
            if progress.finished:
                continue
            stop_checker = StopChecker(request.stops, self.decode, request.prompt)
            own_grammar = rules and rules.fork()
            thinking = ThinkingLimit(request.thinking, self.decode) if request.thinking else None
            sample = _Sample(index, self._draw_params(index), stop_checker, own_grammar, thinking)
            self._follow_reasoning(sample, request.prompt)
            self._add(sample, list(progress.token_ids))
            self._samples[seq_group.add_sequence(progress.token_ids)] = sample

    def drafting_params(self, sequence: Sequence) -> DrawParams | None:
        sample = self._samples[sequence]
        return sample.params if self.request.speculative and not sample.reasoning else None

    def usable_drafts(self, sequence: Sequence, drafts: list[int]) -> int:
        if self.vocabulary.reasoning and self.vocabulary.reasoning[0] in drafts:
            drafts = drafts[: drafts.index(self.vocabulary.reasoning[0])]
        grammar, thinking = self._samples[sequence].grammar, self._samples[sequence].thinking
        if thinking:
            drafts = drafts[: thinking.free_run(drafts)]
        return grammar.allowed_run(drafts) if grammar else len(drafts)

    def draw(self, sequence: Sequence, span: int, drafts: list[int]) -> Draw:
        sample = self._samples[sequence]
        history = sequence.tokens.tobytes() if self._penalised else b""
        masks = sample.grammar.masks(drafts) if sample.grammar else b""
        forced = sample.thinking.forced if sample.thinking else None
        # Inside a character, a grammar allows only the rest of it.
        if forced is not None and (not sample.grammar or sample.grammar.allowed_run([forced])):
            masks = (1 << forced).to_bytes(4 * -(-self.vocabulary.size // 32), "little")
        return Draw(span, sample.params, len(drafts), history, masks, sample.reasoning)

    def commit(
        self,
        scheduler: Scheduler,
        sequence: Sequence,
        tokens: list[int],
        logprobs: list[TokenLogprobs] | None,
    ) -> None:
        sample = self._samples[sequence]
        if not tokens:
            if sample.grammar:
                sample.grammar.check()
            raise InvalidRequest(
                "No token can follow: min_tokens, banned tokens and the output format exclude them "
                "all, or the model's logits are not finite."
            )
        text = self._add(sample, tokens)
        sequence.tokens.extend(tokens)
        scheduler.advance(sequence, len(sequence.tokens) - 1)
        reason = sample.stop_checker.finish_reason
        self.output.deltas.append(
            Delta(sample.index, tokens, text, logprobs and logprobs[: len(tokens)], reason)
        )
        if reason:
            scheduler.free(sequence)

    def _add(self, sample: _Sample, tokens: list[int]) -> str:
        """Return the new text, and cut `tokens` after the one that ends the answer."""
        stop_checker, grammar, text = sample.stop_checker, sample.grammar, ""
        for count, token in enumerate(tokens, 1):
            text += stop_checker.add(token, grammar is not None and grammar.add(token))
            if sample.thinking:
                sample.thinking.add(token)
            if stop_checker.finish_reason:
                del tokens[count:]
                break
        self._follow_reasoning(sample, tokens)
        return text

    def _follow_reasoning(self, sample: _Sample, tokens: Reversible[int]) -> None:
        if markers := self.vocabulary.reasoning:
            last = next((token for token in reversed(tokens) if token in markers), None)
            if last is not None:
                sample.reasoning = last == markers[0]
