"""Binds a tool format to one model's tokenizer and chat template."""

from ....workers.common.protocol.requests import ThinkingBudget
from ..conversation import ToolUse
from ..templates.tokenizer import Tokenizer
from .formats import ToolFormat
from .markers import Markers
from .reasoning import ReasoningBlock, Thinking
from .syntaxes import harmony
from .syntaxes.base import tags


class Dialect:
    """A tool format as one model uses it.

    Models of one format differ in which markers are single tokens, and in whether they reason.
    `block` is the model's reasoning markup, or None.
    """

    def __init__(self, form: ToolFormat, tokenizer: Tokenizer, template: str) -> None:
        self.form = form
        self._tokenizer = tokenizer
        added = tokenizer.added_ids
        self.block: ReasoningBlock | None = next(
            (
                block
                for block in form.blocks
                if form.always_has_markup
                or block.closer in added
                or block.closer.lstrip("</") in template
            ),
            None,
        )
        self.stop_ids = frozenset(added[each] for each in form.stops if each in added)
        reasoning = [self.block.opener, self.block.closer] if self.block else []
        self._all_markers = Markers(tokenizer, [*form.syntax.markup, *reasoning])
        self._reasoning_markers = Markers(tokenizer, reasoning)

    def markers(self, tool_use: ToolUse | None) -> Markers:
        """Returns the marker tokens that have a meaning in the answers to a request."""
        return (
            self._all_markers
            if tool_use or self.form.always_has_markup
            else self._reasoning_markers
        )

    def stray_markers(self, tool_use: ToolUse | None) -> tuple[str, ...]:
        """Returns the markers that are dropped if they appear in the content.

        Reasoning tags stay there as text, unless they are special tokens.
        """
        markers, syntax = self.markers(tool_use), self.form.syntax
        if markers is self._reasoning_markers:
            return tuple(sorted(markers.special))
        tokens = markers.special | (markers.ids.keys() - self._reasoning_markers.ids.keys())
        return (*syntax.stray_markers, *sorted(tokens))

    def thinking(self, prompt: str, started: str | None) -> Thinking:
        """Returns the state of the reasoning block at the start of the answer to `prompt`.

        `started` is the text of the final message, if the answer continues it.
        """
        if self.block is None:
            return Thinking.OVER
        return self.block.within(started) if started is not None else self.block.after(prompt)

    def call_opener(self, tool_use: ToolUse | None) -> str | None:
        """Returns the marker that may begin a call inside reasoning, if any.

        There is none under a grammar, which treats all reasoning as free text.
        """
        return next(iter(self.form.syntax.openers)) if tool_use and not tool_use.enforced else None

    def budget(
        self, tokens: int | None, thinking: Thinking, tool_use: ToolUse | None, constrained: bool
    ) -> ThinkingBudget | None:
        """Returns what a worker needs to end any reasoning after `tokens` tokens."""
        if tokens is None or self.block is None or thinking is Thinking.OVER:
            return None
        closing = self.block.closer
        closers = tags(closing)
        if self.form.call_ends_reasoning and (call := self.call_opener(tool_use)):
            closers += (call,)
        if closing == harmony.NEXT and not constrained:
            # Force the next channel too, or the model could open the analysis channel again.
            closing += harmony.COMMENTARY if tool_use else harmony.FINAL
        added = self._tokenizer.added_ids
        return ThinkingBudget(
            tokens,
            opener=self.block.opener if thinking is Thinking.POSSIBLE else "",
            closers=tuple(added.get(each, each) for each in closers),
            closing=tuple(self._tokenizer.encode(closing)),
        )
