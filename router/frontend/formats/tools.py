"""The formats of tool calls. `prompting`, `parsing` and `constraints` each read these."""

import json
from dataclasses import dataclass

RESULT_OPENER, RESULT_CLOSER = "<tool_response>\n", "</tool_response>"


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments: between tags, or the whole answer."""

    sign: str  # a chat template that holds this uses the format
    arguments_key: str
    separator: str  # between calls
    opener: str = ""
    closer: str = ""
    unless: tuple[str, ...] = ()  # signs of other formats that share `sign`
    one_call_a_turn: bool = False  # its templates refuse a turn with several

    def head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: str) -> str:
        call = self.head(name) + arguments + "}"
        return f"{self.opener}\n{call}\n{self.closer}" if self.opener else call


FORMATS = {
    "hermes": ToolFormat(
        sign="<tool_call>",
        unless=("<function=",),
        arguments_key="arguments",
        separator="\n",
        opener="<tool_call>",
        closer="</tool_call>",
    ),
    "llama3": ToolFormat(
        sign="ipython", arguments_key="parameters", separator="; ", one_call_a_turn=True
    ),
}
FALLBACK = FORMATS["hermes"]  # taught to a model whose template has none of these


def format_of(template: str) -> ToolFormat | None:
    """The first that a chat template's source shows signs of."""
    for form in FORMATS.values():
        if form.sign in template and not any(other in template for other in form.unless):
            return form
    return None
