"""Marks every string that a client gives a chat template, so that none becomes a control token."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from jinja2 import Environment
from tokenizers import AddedToken

from ....workers.common.control_tokens import TextMarker, control_tokens
from ....workers.common.executors import raise_if_cancelled
from ....workers.common.protocol.errors import InvalidRequest
from ..tools.formats import RESULT_CLOSER, RESULT_OPENER, ToolFormat
from .tool_prompts import Turn

MAX_MARKS = 2**19  # for one request; each mark makes the prompt's text longer

# The keys and values that give a turn or a tool its shape. The router looks them up.
_STRUCTURE = ("id", "type", "function", "name", "arguments", "description", "parameters")
_CUTTING_METHODS = {"split", "rsplit", "replace"}
_CHANGES_CASE = {"upper", "lower", "title", "capitalize", "casefold", "swapcase"}


class InputMarkers:
    """The `TextMarker` for each part of a conversation, for one template and tokenizer.

    `answer` and `reasoning` are for an assistant's turns, and allow the model's tags. `text` is for
    everything else.
    """

    def __init__(
        self, added: Mapping[int, AddedToken], source: str, sample: str, tool_format: ToolFormat
    ) -> None:
        """`sample` is a rendered prompt, which shows the tokens that `source` builds from parts."""
        calls = "\n".join(tool_format.syntax.markup)
        blocks = "\n".join(
            tag for block in tool_format.blocks for tag in (block.opener, block.closer)
        )
        results = RESULT_OPENER + RESULT_CLOSER
        tokens = control_tokens(added, "\n".join([source, sample, calls, blocks, results]))
        literals, separators, changes_case = _read_source(source)
        # An answer can show the model's tags for calls and reasoning, and templates look for them.
        # They cannot end a turn, except in the formats that mark whole messages with the same tags.
        special = {token.content for token in added.values() if token.special}
        allowed: set[str] = set()
        if not tool_format.always_has_markup:
            allowed = {token for token in tokens if token not in results}
        call_tags = {token for token in allowed - special if token in calls}
        reasoning_tags = {token for token in allowed if token in blocks}
        self.text = TextMarker(tokens, literals, separators, changes_case)
        self.reasoning = self.text.allowing(call_tags)
        self.answer = self.text.allowing(call_tags | reasoning_tags)


class RequestMarker:
    """Marks the inputs of one rendering. Without `markers`, it leaves them as they are."""

    def __init__(self, markers: InputMarkers | None) -> None:
        self._markers = markers
        self._marks = count(1)
        self._harmless: set[str] = set()  # schemas repeat most of their strings

    def turn(self, turn: Turn) -> Turn:
        """Returns a copy of a turn with its strings marked."""
        if self._markers is None:
            return turn
        raise_if_cancelled()
        marked = {}
        for key, value in turn.items():
            if key == "role":
                marked[key] = value
            elif turn["role"] == "assistant" and key == "content":
                marked[key] = self._markers.answer.mark(value, self._count_mark)
            elif turn["role"] == "assistant" and key == "reasoning_content":
                marked[key] = self._markers.reasoning.mark(value, self._count_mark)
            else:
                marked[key] = self.value(value)
        return marked

    def value(self, value: Any) -> Any:
        """Returns a copy of any JSON value, with its strings and keys marked."""
        if self._markers is None:
            return value
        if isinstance(value, str):
            marked = self._markers.text.mark(value, self._count_mark)
            if len(marked) == len(value):
                self._harmless.add(value)
            return marked
        harmless = self._harmless
        if isinstance(value, dict):
            # Checking here saves a call for each string that is known to need no mark.
            return {
                key if key in harmless else self.value(key): (
                    item if type(item) is str and item in harmless else self.value(item)
                )
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return list(map(self.value, value))
        return value

    def _count_mark(self) -> None:
        raise_if_cancelled()
        if next(self._marks) > MAX_MARKS:
            raise InvalidRequest(
                f"messages and tools spell the model's control tokens over {MAX_MARKS} times, "
                "which is the most that this server reads.",
                "messages",
            )


def _read_source(source: str) -> tuple[set[str], set[str], bool]:
    """Returns a template's literals, those at which it cuts text, and whether it changes case."""
    tokens = list(Environment().lexer.tokenize(source))
    literals = set(_STRUCTURE)
    separators = set()
    changes_case = False
    for index, token in enumerate(tokens):
        before = [each.value for each in tokens[max(index - 2, 0) : index]]
        if token.type == "data":
            literals.add(token.value.strip())
        elif token.type == "string":
            literals.add(token.value)
            if before[-1:] == ["("] and before[0] in _CUTTING_METHODS:
                separators.add(token.value)
        elif token.type == "name" and before[-1:] in (["."], ["|"]):
            literals.add(token.value)  # an attribute may be a key of a client's object
            changes_case |= token.value in _CHANGES_CASE
    return literals, separators, changes_case
