"""Reading an answer as events while it arrives."""

from collections.abc import Sequence

from ....workers.common.protocol.outputs import FinishReason
from ..conversation import ToolUse
from ..events import Event, Finish, Text
from .answer import Answer
from .dialect import Dialect
from .markers import Spelling
from .reader import Reader, Step
from .reasoning import Thinking
from .syntaxes.harmony import Harmony


class TextParser:
    """For an answer that has no markup."""

    reasoning_tokens = 0

    def feed(self, text: str, token_ids: Sequence[int], finish: FinishReason | None) -> list[Event]:
        events: list[Event] = [Text(text)] if text else []
        if finish:
            events.append(Finish(finish))
        return events


class ChoiceParser(TextParser):
    """However the text is cut into pieces, its reasoning, content and calls add up to the same."""

    def __init__(
        self, dialect: Dialect, thinking: Thinking, use: ToolUse | None, continues: bool = False
    ) -> None:
        self._spelling = Spelling(dialect.markers(use))
        self._reader, self._answer = Reader(self._spelling), Answer(use, dialect.strays(use))
        self._steps = self._read(dialect, thinking, continues)
        self._counted = self._closed_tokens = 0  # blocks of reasoning, and their tokens

    def feed(self, text: str, token_ids: Sequence[int], finish: FinishReason | None) -> list[Event]:
        answer = self._answer
        self._spelling.token_ids += token_ids
        self._reader.add(text, finish)
        next(self._steps, None)
        if answer.thinks_since is not None or len(answer.thoughts) > self._counted:
            self._count_reasoning()
        events = answer.take_events()
        if finish:
            called = finish == "stop" and answer.calls and not answer.unfinished
            events.append(Finish("tool_calls" if called else finish))
        return events

    def _read(self, dialect: Dialect, thinking: Thinking, continues: bool) -> Step[None]:
        reader, answer, form = self._reader, self._answer, dialect.form
        has_channels = isinstance(form.syntax, Harmony)  # whose reasoning is one more message
        if dialect.block and thinking is not Thinking.OVER and not has_channels:
            call = dialect.call_opener(answer.use)
            yield from dialect.block.read(reader, answer, thinking, call, form.call_ends_reasoning)
        if (answer.use or form.marks_all) and not (has_channels and continues):
            yield from form.syntax.read(reader, answer)
        while (yield from reader.until(answer.strays, answer.say)):
            answer.markup()
        answer.close()

    def _count_reasoning(self) -> None:
        answer, count = self._answer, self._spelling.count
        self._closed_tokens += sum(count(*span) for span in answer.thoughts[self._counted :])
        self._counted, since = len(answer.thoughts), answer.thinks_since
        still_open = 0 if since is None else count(since, self._reader.position)
        self.reasoning_tokens = self._closed_tokens + still_open
