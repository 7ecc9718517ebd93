"""One of a request's `n` answers: what it may draw next, and what a drawn token does to it."""

from collections.abc import Reversible
from collections.abc import Sequence as Tokens

from ...common.protocol.outputs import Delta, Output
from ..sequence import Sequence
from ..step import Constraint, SamplerParams
from .bans import TokenFilter
from .grammar import GrammarMatcher
from .stops import StopChecker
from .thinking import ThinkingLimit
from .vocabulary import Vocabulary


class Sample:
    """Its state depends on its tokens alone, so it resumes from a sequence that has some."""

    __slots__ = (
        *("_append", "_id", "_markers", "_thinking", "_vocabulary_size", "grammar", "index"),
        *("params", "plain", "reasoning", "sequence", "stop_checker", "verifying"),
    )

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        params: SamplerParams,
        vocabulary: Vocabulary,
        grammar: GrammarMatcher | TokenFilter | None,
        stop_checker: StopChecker,
        reasoning: bool,
    ) -> None:
        """The last three are as they stand after the prompt."""
        request = sequence.seq_group.request
        decode = vocabulary.decoder(request.shown_ids)
        self.index, self.sequence, self.params, self.grammar = index, sequence, params, grammar
        sequence.mask_meter = grammar.meter if grammar else None
        self.stop_checker = stop_checker
        self.plain = False  # whether `stream` can take its tokens
        self.reasoning = reasoning
        self.verifying = False  # its last span ended in drafts
        self._id, self._append = request.id, sequence.tokens.append
        self._markers, self._vocabulary_size = vocabulary.reasoning or (), vocabulary.size
        self._thinking = ThinkingLimit(request.thinking, decode) if request.thinking else None
        self.read(sequence.tokens[len(request.prompt) :].tolist())

    @property
    def constrained(self) -> bool:
        return bool(self.params.sampling.penalised or self.grammar or self._thinking)

    def constraint(self, drafts: Tokens[int]) -> Constraint:
        history = self.sequence.tokens.tobytes() if self.params.sampling.penalised else b""
        masks = self.grammar.masks(drafts) if self.grammar else b""
        forced = self._thinking.forced if self._thinking else None
        # Inside a character, a grammar allows only the rest of it.
        if forced is not None and (not self.grammar or self.grammar.allowed_run([forced])):
            masks = (1 << forced).to_bytes(4 * -(-self._vocabulary_size // 32), "little")
        return Constraint(history, masks)

    def usable_drafts(self, drafts: list[int]) -> int:
        if self.grammar and not self.grammar.takes_drafts:
            return 0
        if (markers := self._markers) and markers[0] in drafts:
            drafts = drafts[: drafts.index(markers[0])]
        if self._thinking:
            drafts = drafts[: self._thinking.free_run(drafts)]
        return self.grammar.allowed_run(drafts) if self.grammar else len(drafts)

    def allow_streaming(self) -> None:
        """Call once the request's first output is made."""
        alone = self.sequence.seq_group.request.n == 1 and self.params.logprobs < 0
        self.plain = alone and not (self.grammar or self._thinking)

    def stream(self, token: int) -> Output | None:
        """Commit a token in one call, if the request's whole output is that token and its text."""
        if not self.plain or token < 0 or token in self._markers:
            return None
        self._append(token)
        stop_checker = self.stop_checker
        text, reason = stop_checker.add(token), stop_checker.finish_reason
        output = Output(self._id, [Delta(0, [token], text, None, reason)])
        if reason:
            output.finished = True
        return output

    def read(self, tokens: list[int]) -> str:
        """Return the new text, and cut `tokens` after the one that ends the answer."""
        stop_checker, grammar, text = self.stop_checker, self.grammar, ""
        for count, token in enumerate(tokens, 1):
            text += stop_checker.add(token, grammar is not None and grammar.add(token))
            if self._thinking:
                self._thinking.add(token)
            if stop_checker.finish_reason:
                del tokens[count:]
                break
        if self._markers:
            self.reasoning = ends_in_reasoning(tokens, self._markers, self.reasoning)
        return text


def ends_in_reasoning(tokens: Reversible[int], markers: Tokens[int], began_in: bool) -> bool:
    last = next((token for token in reversed(tokens) if token in markers), None)
    return began_in if last is None else last == markers[0]
