"""Streaming parsers that turn one choice's text into content, reasoning and tool call events."""

from collections.abc import Sequence

from ....workers.common.protocol.outputs import FinishReason
from ..conversation import ToolUse
from ..events import Event, Finish, Text
from .answer import Answer
from .dialect import Dialect
from .markers import TokenPositions
from .reader import Reader, Step
from .reasoning import Thinking
from .syntaxes.harmony import Harmony


class TextParser:
    """Parses an answer that has no markup, so all of its text is content."""

    reasoning_tokens = 0

    def feed(self, text: str, token_ids: Sequence[int], finish: FinishReason | None) -> list[Event]:
        """Returns the events for the answer's next piece. The last piece has a `finish`."""
        events: list[Event] = [Text(text)] if text else []
        if finish:
            events.append(Finish(finish))
        return events


class ChoiceParser(TextParser):
    """Parses an answer that may hold reasoning and tool calls.

    However the text is cut into pieces, its reasoning, content and calls add up to the same. The
    parser is a generator (see `reader.py`), which `feed` resumes with each piece.
    """

    def __init__(
        self,
        dialect: Dialect,
        thinking: Thinking,
        tool_use: ToolUse | None,
        continues: bool = False,
    ) -> None:
        self._positions = TokenPositions(dialect.markers(tool_use))
        self._reader = Reader(self._positions)
        self._answer = Answer(tool_use, dialect.stray_markers(tool_use))
        self._steps = self._read(dialect, thinking, continues)
        self._counted_blocks = 0  # closed blocks of reasoning
        self._closed_tokens = 0  # the tokens in those blocks

    def feed(self, text: str, token_ids: Sequence[int], finish: FinishReason | None) -> list[Event]:
        answer = self._answer
        self._positions.token_ids += token_ids
        self._reader.add(text, finish)
        next(self._steps, None)
        if (
            answer.reasoning_start is not None
            or len(answer.reasoning_ranges) > self._counted_blocks
        ):
            self._count_reasoning()
        events = answer.take_events()
        if finish:
            called = finish == "stop" and answer.calls and not answer.unfinished
            events.append(Finish("tool_calls" if called else finish))
        return events

    def _read(self, dialect: Dialect, thinking: Thinking, continues: bool) -> Step[None]:
        """Reads the whole answer: any reasoning first, then content and calls."""
        reader, answer, form = self._reader, self._answer, dialect.form
        has_channels = isinstance(form.syntax, Harmony)  # Harmony reads its own reasoning
        if dialect.block and thinking is not Thinking.OVER and not has_channels:
            call = dialect.call_opener(answer.tool_use)
            yield from dialect.block.read(reader, answer, thinking, call, form.call_ends_reasoning)
        if (answer.tool_use or form.always_has_markup) and not (has_channels and continues):
            yield from form.syntax.read(reader, answer)
        while (yield from reader.until(answer.stray_markers, answer.add_content)):
            answer.note_markup()
        answer.close()

    def _count_reasoning(self) -> None:
        """Updates `reasoning_tokens`, counting each closed block only once."""
        answer, count = self._answer, self._positions.count
        self._closed_tokens += sum(
            count(*block) for block in answer.reasoning_ranges[self._counted_blocks :]
        )
        self._counted_blocks = len(answer.reasoning_ranges)
        since = answer.reasoning_start
        still_open = 0 if since is None else count(since, self._reader.position)
        self.reasoning_tokens = self._closed_tokens + still_open
