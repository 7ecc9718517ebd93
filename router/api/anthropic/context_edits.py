"""Anthropic's `context_management`: edits that clear old thinking and old tool results."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from ....configs.api import Many
from ...frontend.conversation import Conversation, Message, PastCall, PastFunction
from ...frontend.options.validation import Strict
from ..agents.history import without_old_reasoning

CountTokens = Callable[[Conversation], Awaitable[int]]

_CLEARED = "[This result was cleared to save context.]"


class InputTokens(Strict):
    type: Literal["input_tokens"]
    value: int = Field(ge=0)


class ToolUses(Strict):
    type: Literal["tool_uses"]
    value: int = Field(ge=0)


class ThinkingTurns(Strict):
    type: Literal["thinking_turns"]
    value: int = Field(ge=1)


class AllTurns(Strict):
    type: Literal["all"]


class ClearThinking(Strict):
    """Removes the thinking of all but the latest turns."""

    type: Literal["clear_thinking_20251015"]
    keep: ThinkingTurns | AllTurns | Literal["all"] = ThinkingTurns(type="thinking_turns", value=1)

    def applied(self, messages: list[Message]) -> tuple[list[Message], int]:
        """Return the edited messages, and the number of turns that lost their thinking."""
        if not isinstance(self.keep, ThinkingTurns):
            return messages, 0
        return without_old_reasoning(messages, self.keep.value)


class ClearToolUses(Strict):
    """Replaces the results of all but the latest calls with a note, once `trigger` is passed."""

    type: Literal["clear_tool_uses_20250919"]
    trigger: InputTokens | ToolUses = InputTokens(type="input_tokens", value=100_000)
    keep: ToolUses = ToolUses(type="tool_uses", value=3)
    clear_at_least: InputTokens | None = None
    exclude_tools: Many[str] | None = None
    clear_tool_inputs: bool | Many[str] | None = None

    def applied(self, messages: list[Message]) -> tuple[list[Message], int]:
        """Return the edited messages, and the number of calls that were cleared."""
        calls = [call for message in messages for call in message.tool_calls or ()]
        if isinstance(self.trigger, ToolUses) and len(calls) <= self.trigger.value:
            return messages, 0
        excluded = set(self.exclude_tools or ())
        clearable = [call for call in calls if call.function.name not in excluded]
        left = count = max(0, len(clearable) - self.keep.value)
        inputs = self.clear_tool_inputs or ()
        loses_input = {call.function.name for call in calls} if inputs is True else set(inputs)
        cleared: set[str | None] = set()  # the ids of the latest turn's cleared calls
        edited = []
        for message in messages:
            if message.tool_calls:
                cleared = set()
                kept_calls = []
                for call in message.tool_calls:
                    if left and (name := call.function.name) not in excluded:
                        left -= 1
                        cleared.add(call.id)
                        if name in loses_input:
                            call = PastCall(id=call.id, function=PastFunction(name=name))
                    kept_calls.append(call)
                message = message.model_copy(update={"tool_calls": kept_calls})
            elif message.role == "tool" and message.tool_call_id in cleared:
                message = message.model_copy(update={"content": _CLEARED})
            edited.append(message)
        return edited, count


class Compact(Strict):
    """Asks for a summary once `trigger` is reached. Such a prompt is refused."""

    type: Literal["compact_20260112"]
    trigger: InputTokens | None = None
    instructions: str | None = None
    pause_after_compaction: bool | None = None


Edit = Annotated[ClearThinking | ClearToolUses | Compact, Field(discriminator="type")]


class ContextEdits(Strict):
    """The edits of one request, which apply in order."""

    edits: Many[Edit] = Field(default_factory=list, max_length=4)

    @property
    def keeps_reasoning(self) -> bool:
        """Whether the thinking of earlier turns is asked to stay in the prompt."""
        keeps = [edit.keep for edit in self.edits if isinstance(edit, ClearThinking)]
        return any(not isinstance(keep, ThinkingTurns) or keep.value > 1 for keep in keeps)

    @property
    def compaction_thresholds(self) -> list[int]:
        compactions = [edit for edit in self.edits if isinstance(edit, Compact)]
        return [edit.trigger.value if edit.trigger else 150_000 for edit in compactions]

    async def apply(
        self,
        conversation: Conversation,
        count_tokens: CountTokens,
        run: Callable[..., Awaitable[tuple[list[Message], int]]],
    ) -> tuple[Conversation, list[dict[str, Any]]]:
        """Return the edited conversation, and the reply's `applied_edits`.

        `run` calls a function with its arguments, off the event loop if the request is large.
        """
        reports = []
        for edit in self.edits:
            if isinstance(edit, Compact):
                continue
            messages, cleared = await run(edit.applied, conversation.messages)
            if not cleared:
                continue
            tokens = await count_tokens(conversation)
            clears_tools = isinstance(edit, ClearToolUses)
            trigger = edit.trigger if isinstance(edit, ClearToolUses) else None
            if isinstance(trigger, InputTokens) and tokens <= trigger.value:
                continue
            edited = conversation.model_copy(update={"messages": messages})
            saved = max(0, tokens - await count_tokens(edited))
            least = edit.clear_at_least if isinstance(edit, ClearToolUses) else None
            if least and saved < least.value:
                continue
            conversation = edited
            unit = "cleared_tool_uses" if clears_tools else "cleared_thinking_turns"
            reports.append({"type": edit.type, unit: cleared, "cleared_input_tokens": saved})
        return conversation, reports
