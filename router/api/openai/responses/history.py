"""Reads a conversation's items into chat messages and tools."""

from .....workers.common.protocol.errors import InvalidRequest
from ....frontend.conversation import ImageUrl, Part, PastCall, PastFunction, TextPart, text_of
from ....frontend.options.validation import shown
from ....frontend.tools.custom import past_custom_call
from ...agents.bodies import Other
from ...agents.history import History, text_part, unreadable
from . import items
from .built_in import BUILT_IN
from .tools import Toolbox, flat_name

# The calls and results of tools that a provider hosts.
_HOSTED = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "clock_call",
    "clock_call_output",
    "mcp_call",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "program",
    "program_output",
)


class ItemReader:
    """Adds each item to a `History` and a `Toolbox`, or refuses it."""

    def __init__(self, history: History, toolbox: Toolbox) -> None:
        self._history = history
        self._toolbox = toolbox
        self.effort: str | None = None  # from the latest `configuration_update`
        # An assistant's unfinished text waits here, since the next message may continue it.
        self._unfinished: list[str] = []

    def finish(self) -> bool:
        """End the history, and return whether the answer is to continue its last message."""
        text = "".join(self._unfinished)
        self._unfinished = []
        if text:
            self._history.add("assistant", [text_part(text)])
        return bool(text)

    def add(self, item: items.Item, field: str) -> None:
        if isinstance(item, items.MessageItem) and item.role == "assistant":
            self._add_answer(item, field)
            return
        self.finish()
        history = self._history
        match item:
            case items.MessageItem():
                of_tool = item.role == "user" and history.ends_in_result
                history.add(item.role, self._parts(item.content, f"{field}.content", of_tool))
            case items.AgentMessageItem():
                heading = text_part(f"A message from {item.author} to {item.recipient}:")
                parts = self._parts(item.content, f"{field}.content", of_tool=True)
                history.add("user", [heading, *parts])
            case items.TimeItem():
                history.add("system", [text_part(f"The time is now {item.current_time}.")])
            case items.ReasoningItem():
                history.add_reasoning("\n".join(p.text for p in item.content or item.summary or ()))
            case items.ToolsItem():
                self._toolbox.add(item.tools, f"{field}.tools", in_history=True)
            case items.ConfigurationItem():
                self.effort = item.reasoning.effort or self.effort
            case items.FunctionCallItem() | items.CustomCallItem() | items.BuiltInCallItem():
                self._add_call(item)
            case Other() if item.type in _HOSTED:
                pass
            case _:
                self._add_output(item, field)

    def _add_answer(self, item: items.MessageItem, field: str) -> None:
        parts = self._parts(item.content, f"{field}.content", of_tool=False)
        unfinished = item.status in ("incomplete", "in_progress")
        if (unfinished or self._unfinished) and all(isinstance(part, TextPart) for part in parts):
            self._unfinished.append(text_of(parts))
            parts = []
        if parts or not unfinished:
            self.finish()
            self._history.add("assistant", parts)

    def _add_call(
        self, item: items.FunctionCallItem | items.CustomCallItem | items.BuiltInCallItem
    ) -> None:
        if isinstance(item, items.BuiltInCallItem):
            if item.execution == "server":
                return
            name = item.type.removesuffix("_call")
            function = PastFunction(name=name, arguments=BUILT_IN[name].as_written(item.arguments))
            call = PastCall(id=item.call_id, function=function)
        elif isinstance(item, items.CustomCallItem):
            call = past_custom_call(item.call_id, flat_name(item.name, item.namespace), item.input)
        else:
            name = flat_name(item.name, item.namespace)
            call = PastCall(
                id=item.call_id, function=PastFunction(name=name, arguments=item.arguments)
            )
        self._toolbox.load(call.function.name)
        is_async = not isinstance(item, items.BuiltInCallItem) and bool(item.is_async)
        self._history.add_call(call, is_async)

    def _add_output(self, item: items.Item, field: str) -> None:
        name = None
        match item:
            case items.CallOutputItem():
                name = item.name and flat_name(item.name, item.namespace)
                parts = self._parts(item.output, f"{field}.output", of_tool=True)
            case items.LocalShellOutputItem():
                parts = [text_part(item.output)]
            case items.ShellOutputItem():
                parts = [text_part(_command_text(command)) for command in item.output]
            case items.PatchOutputItem():
                verdict = (
                    "The patch failed." if item.status == "failed" else "The patch was applied."
                )
                parts = [text_part(text) for text in (verdict, item.output) if text]
            case items.SearchOutputItem():
                names = ", ".join(self._toolbox.add(item.tools, f"{field}.tools", in_history=True))
                if item.execution == "server":
                    return
                parts = [
                    text_part(f"You can now call: {names}." if names else "No tool was found.")
                ]
            case _:
                raise InvalidRequest(
                    f"{field} is of the type {shown(item.type)}, which this server cannot show to "
                    "a model. Send its content as a message, or as a function's call or output.",
                    field,
                )
        if item.call_id:
            self._history.add_result(item.call_id, parts)
        else:
            self._history.add_result_without_id(name, parts)

    def _parts(self, content: items.Content, field: str, of_tool: bool) -> list[Part]:
        if isinstance(content, str):
            return [text_part(content)]
        parts = []
        for index, part in enumerate(content):
            if isinstance(part, items.ItemImage) and part.image_url is not None:
                url = ImageUrl(url=part.image_url, detail=part.detail)
                parts.append(self._history.image(url, f"{field}[{index}]"))
            elif isinstance(part, items.ItemImage | Other):
                parts.append(unreadable(part.type, f"{field}[{index}]", of_tool))
            else:
                parts.append(text_part(part.text))
        return parts


def _command_text(command: items.CommandOutput) -> str:
    timed_out = command.outcome.type == "timeout"
    ending = "The command timed out." if timed_out else f"Exit code: {command.outcome.exit_code}"
    errors = command.stderr and f"Standard error:\n{command.stderr}"
    return "\n".join(filter(None, (command.stdout, errors, ending)))
