"""One of a request's `n` answers: which tokens it may sample next, and how it takes them in."""

from collections.abc import Reversible
from collections.abc import Sequence as Tokens

from ...common.protocol.errors import InvalidRequest
from ...common.protocol.outputs import Delta, TokenLogprobs
from ..sequence import Sequence
from ..step import Constraint, SamplerParams
from .bans import TokenFilter
from .grammar import GrammarMatcher
from .stops import StopChecker
from .thinking import ThinkingLimit
from .vocabulary import Vocabulary


class Sample:
    """A sample's state depends only on its tokens, so another worker can resume it from them."""

    __slots__ = (
        "_markers",
        "_num_logits",
        "_thinking",
        "_tokens",
        "closed",
        "grammar",
        "index",
        "params",
        "reasoning",
        "request_id",
        "sequence",
        "stop_checker",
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
        """`sequence`, `grammar`, `stop_checker` and `reasoning` stand at the prompt's end."""
        request = sequence.seq_group.request
        self.index = index
        self.request_id = request.id
        self.sequence = sequence
        self.params = params
        self.grammar = grammar
        self.stop_checker = stop_checker
        self.reasoning = reasoning  # whether it is between the vocabulary's reasoning markers
        self.closed = False  # it has finished, failed or been cancelled, and takes no more tokens
        self._tokens = sequence.tokens
        self._markers: tuple[int, ...] = vocabulary.reasoning or ()
        self._num_logits = vocabulary.num_logits
        self._thinking = None
        if request.thinking:
            self._thinking = ThinkingLimit(request.thinking, vocabulary.decoder(request.shown_ids))
        sequence.mask_meter = grammar.meter if grammar else None

    @property
    def constrained(self) -> bool:
        """Whether the sampler needs a `Constraint` for this sample in every step."""
        return bool(self.params.sampling.penalised or self.grammar or self._thinking)

    def constraint(self, drafts: Tokens[int]) -> Constraint:
        """Return the penalty history, and the masks for the next token and after each draft."""
        history = self._tokens.tobytes() if self.params.sampling.penalised else b""
        masks = self.grammar.masks(drafts) if self.grammar else b""
        forced = self._thinking.forced if self._thinking else None
        # In the middle of a character a grammar allows only the rest of it, so forcing must wait.
        if forced is not None and (not self.grammar or self.grammar.allowed_run([forced])):
            mask_words = -(-self._num_logits // 32)
            masks = (1 << forced).to_bytes(4 * mask_words, "little")
        return Constraint(history, masks)

    @property
    def takes_unseen_drafts(self) -> bool:
        """Whether the sample may verify drafts that `usable_drafts` has not been asked about."""
        speculative = self.sequence.seq_group.request.speculative
        return speculative and not self._markers and (not self.grammar or self.grammar.takes_drafts)

    def constraint_for_unseen(self, drafts: list[int]) -> Constraint:
        """Like `constraint`, for such drafts. No token is allowed after one that is not usable."""
        usable = self.usable_drafts(drafts)
        constraint = self.constraint(drafts[:usable])
        if usable == len(drafts):
            return constraint
        row_bytes = 4 * -(-self._num_logits // 32)
        masks = constraint.masks or b"\xff" * (row_bytes * (1 + usable))
        return Constraint(constraint.history, masks + bytes(row_bytes * (len(drafts) - usable)))

    def usable_drafts(self, drafts: list[int]) -> int:
        """Return how many of the leading drafts may be verified."""
        if self.grammar and not self.grammar.takes_drafts:
            return 0
        if self._markers and self._markers[0] in drafts:
            drafts = drafts[: drafts.index(self._markers[0])]
        if self._thinking:
            drafts = drafts[: self._thinking.unforced_drafts(drafts)]
        return self.grammar.allowed_run(drafts) if self.grammar else len(drafts)

    def commit(self, tokens: list[int], logprobs: list[TokenLogprobs] | None = None) -> Delta:
        """Append a step's tokens to the answer, and return them with their text.

        Every sampled token passes through here. Tokens after the one that ends the answer are
        deleted from the list. Raises `InvalidRequest` if the answer cannot go on.
        """
        if not tokens:
            raise self._dead_end()
        stop_checker = self.stop_checker
        length_before = stop_checker.length
        text = ""
        for token in tokens:
            text += stop_checker.add(token, self.grammar is not None and self.grammar.add(token))
            self._tokens.append(token)
            if self._thinking is not None:
                self._thinking.add(token)
            if token in self._markers:
                self.reasoning = token == self._markers[0]
            if stop_checker.finish_reason is not None:
                return self._finish(tokens, text, logprobs, length_before)
        return Delta(self.index, tokens, text, logprobs)

    def resume(self, tokens: list[int]) -> None:
        """Replay the tokens that another worker has already sent."""
        taken = len(self.commit(tokens[:]).token_ids)
        # Even if they contain a stop, the request must get an output that says it has finished.
        self._tokens.extend(tokens[taken:])
        self.closed = False

    def _finish(
        self, tokens: list[int], text: str, logprobs: list[TokenLogprobs] | None, length_before: int
    ) -> Delta:
        """Return the answer's last delta, without the tokens that came after its end."""
        self.closed = True
        taken = self.stop_checker.length - length_before
        del tokens[taken:]
        if logprobs:
            logprobs = logprobs[:taken]
        reason, stop_string = self.stop_checker.finish_reason, self.stop_checker.stop_string
        return Delta(self.index, tokens, text, logprobs, reason, stop_string=stop_string)

    def _dead_end(self) -> InvalidRequest:
        """Return the error for a step that allowed no token, or raise the grammar's own."""
        if self.grammar:
            self.grammar.check()
        return InvalidRequest(
            "No token can follow: min_tokens, banned tokens and the output format exclude them "
            "all, or the model's logits are not finite."
        )


def ends_in_reasoning(tokens: Reversible[int], markers: Tokens[int]) -> bool:
    """Return whether the last reasoning marker among the tokens is the opening one."""
    last_marker = next((token for token in reversed(tokens) if token in markers), None)
    return last_marker == markers[0]
