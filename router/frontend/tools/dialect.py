"""A format as one model speaks it: with its tokens, and with or without reasoning."""

from ....workers.common.protocol.requests import ThinkingBudget
from ..conversation import ToolUse
from ..templates.tokenizer import Tokenizer
from .formats import ToolFormat
from .markers import Markers
from .reasoning import ReasoningBlock, Thinking
from .syntaxes import harmony
from .syntaxes.base import tags


class Dialect:
    def __init__(self, form: ToolFormat, tokenizer: Tokenizer, template: str) -> None:
        self.form, self._tokenizer = form, tokenizer
        added = tokenizer.added_ids
        self.block: ReasoningBlock | None = next(
            (
                block
                for block in form.blocks
                if form.marks_all or block.closer in added or block.closer.lstrip("</") in template
            ),
            None,
        )
        self.stop_ids = frozenset(added[each] for each in form.stops if each in added)
        reasoning = [self.block.opener, self.block.closer] if self.block else []
        self._of_all = Markers(tokenizer, [*form.syntax.markup, *reasoning])
        self._of_reasoning = Markers(tokenizer, reasoning)

    def markers(self, use: ToolUse | None) -> Markers:
        return self._of_all if use or self.form.marks_all else self._of_reasoning

    def strays(self, use: ToolUse | None) -> tuple[str, ...]:
        """What is dropped from the content. Reasoning's own tags are text there, unless special."""
        markers, syntax = self.markers(use), self.form.syntax
        if markers is self._of_reasoning:
            return tuple(sorted(markers.special))
        tokens = markers.special | (markers.ids.keys() - self._of_reasoning.ids.keys())
        return (*syntax.strays, *sorted(tokens))

    def thinking(self, prompt: str, started: str | None) -> Thinking:
        """Where the answer to `prompt` begins. It may have `started` in the last message."""
        if self.block is None:
            return Thinking.OVER
        return self.block.within(started) if started is not None else self.block.after(prompt)

    def call_opener(self, use: ToolUse | None) -> str | None:
        """What may begin a call inside reasoning. A grammar leaves reasoning free, so none does."""
        return next(iter(self.form.syntax.openers)) if use and not use.enforced else None

    def budget(
        self, tokens: int | None, thinking: Thinking, use: ToolUse | None, constrained: bool
    ) -> ThinkingBudget | None:
        if tokens is None or self.block is None or thinking is Thinking.OVER:
            return None
        closing, closers = self.block.closer, tags(self.block.closer)
        if self.form.call_ends_reasoning and (call := self.call_opener(use)):
            closers += (call,)
        if closing == harmony.NEXT and not constrained:  # or it could open the block again
            closing += harmony.COMMENTARY if use else harmony.FINAL
        added = self._tokenizer.added_ids
        return ThinkingBudget(
            tokens,
            opener=self.block.opener if thinking is Thinking.POSSIBLE else "",
            closers=tuple(added.get(each, each) for each in closers),
            closing=tuple(self._tokenizer.encode(closing)),
        )
