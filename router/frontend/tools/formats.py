"""The table of tool formats: how each family of models writes calls and reasoning.

To add a format, add a row to `FORMATS` and its name in `configs/api.py`.
"""

from dataclasses import dataclass, replace
from typing import Literal

from .reasoning import THINK, ReasoningBlock
from .syntaxes import harmony
from .syntaxes.base import Syntax
from .syntaxes.gemma import GemmaCalls
from .syntaxes.json_calls import JsonObjects, NamedJson
from .syntaxes.pythonic import Pythonic
from .syntaxes.tagged import Tagged

RESULT_OPENER, RESULT_CLOSER = "<tool_response>\n", "</tool_response>"


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """One model family's markup, and what its chat templates require of earlier tool calls."""

    signature: tuple[str, ...]  # a chat template that holds all of these uses the format
    syntax: Syntax
    blocks: tuple[ReasoningBlock, ...] = (THINK,)  # the reasoning markups that a model may use
    stops: tuple[str, ...] = ()  # tokens that end a turn, though a checkpoint may not list them
    call_ends_reasoning: bool = False  # a call may start without the reasoning block's closer
    always_has_markup: bool = False  # every answer has this markup, even without tools
    # The other fields say what the family's templates require of a conversation's earlier turns.
    ids: Literal["any", "nine characters", "numbered"] = "any"  # the form of calls' ids
    calls_per_turn: Literal["any", "one", "one, then its result"] = "any"
    text_as_reasoning: bool = False  # text before a call can only be rendered as reasoning
    tools_in_system_turn: bool = False  # the template reads tools from the system message
    result_role: str = "tool"  # the role of a message that holds a tool's result


_CALL = '{"name": "{name}", "arguments": '
_NAME = r"(?P<name>[\w.:/-]+?)"
_MISTRAL_BLOCKS = (ReasoningBlock("[THINK]", "[/THINK]"), THINK)
_MISTRAL = NamedJson(
    head="[TOOL_CALLS]{name}[ARGS]",
    opener="[TOOL_CALLS]",
    header=_NAME + r"(?:\[CALL_ID\](?:(?P<id>[A-Za-z0-9]{9})|\w*))?(?:\[ARGS\])?",
    stray_markers=("[CALL_ID]", "[ARGS]"),
)
_GRANITE = JsonObjects(
    before="<|tool_call|>[",
    head=_CALL,
    tail="}",
    between=", ",
    after="]",
    bare="[",
    starts=("<|tool_call|>", "<tool_call>"),
    stray_markers=("</tool_call>",),
)
_DEEPSEEK = NamedJson(
    before="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    after="<｜tool▁calls▁end｜>",
    opener="<｜tool▁call▁begin｜>",
    header=rf"(?:function<｜tool▁sep｜>)?{_NAME}\s*(?:<｜tool▁sep｜>|```json)",
    stray_markers=("<｜tool▁sep｜>",),
)


def _dsml(block: str, space: str = "") -> Tagged:
    """Returns DeepSeek's DSML syntax. Its versions differ in the outer tag's name and a space."""
    dsml = "｜DSML｜" + space
    return Tagged(
        before=f"\n\n<{dsml}{block}>\n",
        head=f'<{dsml}invoke name="{{name}}">\n',
        parameter=f'<{dsml}parameter name="{{key}}" string="{{kind}}">'
        f"{{value}}</{dsml}parameter>\n",
        kinds=("true", "false"),
        tail=f"</{dsml}invoke>\n",
        after=f"</{dsml}{block}>",
    )


def _glm(*signature: str, space: str) -> ToolFormat:
    """Returns a GLM format. Its versions differ in the white space between tags."""
    syntax = Tagged(
        head="<tool_call>{name}" + space,
        parameter=f"<arg_key>{{key}}</arg_key>{space}<arg_value>{{value}}</arg_value>{space}",
        tail="</tool_call>",
        between=space,
        stray_markers=("</tool_call>",),
    )
    return ToolFormat(signature, syntax, stops=("<|observation|>", "<|user|>"))


FORMATS = {  # Order matters: a template gets the first format whose signature it contains.
    "harmony": ToolFormat(
        ("<|channel|>", "<|message|>"),
        harmony.Harmony(),
        (ReasoningBlock(harmony.ANALYSIS, harmony.NEXT),),
        stops=("<|call|>", "<|return|>"),
        always_has_markup=True,
        calls_per_turn="one, then its result",
        text_as_reasoning=True,
    ),
    "gemma4": ToolFormat(
        ("<|tool_call>",),
        GemmaCalls(),
        (ReasoningBlock("<|channel>thought", "<channel|>"),),
        stops=("<|tool_response>", "<turn|>"),
        ids="nine characters",  # any form works, but a result must repeat its call's id
        text_as_reasoning=True,
    ),
    "kimi_k3": ToolFormat(
        ("<|open|>", "<|sep|>"),
        Tagged(
            before="<|close|>response<|sep|><|open|>tools<|sep|>",
            head='<|open|>call tool="{name}" index="{index}"<|sep|>',
            parameter='<|open|>argument key="{key}" type="{kind}"<|sep|>{value}'
            "<|close|>argument<|sep|>",
            tail="<|close|>call<|sep|>",
            after="<|close|>tools<|sep|><|close|>message<|sep|>",
            ending="<|close|>response<|sep|><|close|>message<|sep|>",
            stray_markers=("<|open|>response<|sep|>",),
        ),
        (ReasoningBlock("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),),
        stops=("<|end_of_msg|>",),
        always_has_markup=True,
    ),
    "kimi_k2": ToolFormat(
        ("<|tool_calls_section_begin|>",),
        NamedJson(
            before="<|tool_calls_section_begin|>",
            head="<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
            tail="<|tool_call_end|>",
            after="<|tool_calls_section_end|>",
            opener="<|tool_call_begin|>",
            header=rf"(?:functions\.)?{_NAME}(?::\d+)?\s*<\|tool_call_argument_begin\|>",
            stray_markers=("<|tool_call_argument_begin|>",),
        ),
        stops=("<|im_end|>",),
        ids="numbered",
    ),
    "deepseek_v32": ToolFormat(("｜DSML｜", "function_calls>"), _dsml("function_calls")),
    "deepseek_v4": ToolFormat(("｜DSML｜", "tool_calls>"), _dsml("tool_calls")),
    "deepseek_v41": ToolFormat(("｜DSML｜", " calls>"), _dsml("calls", space=" ")),
    "deepseek_v3": ToolFormat(
        ("<｜tool▁sep｜>", "```json"),
        replace(
            _DEEPSEEK,
            head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
            tail="\n```<｜tool▁call▁end｜>",
            between="\n",
        ),
    ),
    "deepseek_v31": ToolFormat(("<｜tool▁sep｜>",), _DEEPSEEK),
    "minimax_m2": ToolFormat(
        ("<minimax:tool_call>",),
        Tagged(
            before="<minimax:tool_call>\n",
            head='<invoke name="{name}">\n',
            parameter='<parameter name="{key}">{value}</parameter>\n',
            tail="</invoke>\n",
            after="</minimax:tool_call>",
        ),
    ),
    "glm47": _glm("</arg_key><arg_value>", space=""),
    "glm45": _glm("<arg_key>", space="\n"),
    "qwen3_coder": ToolFormat(
        ("<tool_call>", "<function="),
        Tagged(
            head="<tool_call>\n<function={name}>\n",
            parameter="<parameter={key}>\n{value}\n</parameter>\n",
            tail="</function>\n</tool_call>",
            between="\n",
        ),
        call_ends_reasoning=True,
    ),
    "hermes": ToolFormat(
        ("<tool_call>",),
        JsonObjects(
            head="<tool_call>\n" + _CALL,
            tail="}\n</tool_call>",
            between="\n",
            starts=("<tool_call>",),
            # A small model copies the tags around a result into its answer.
            stray_markers=("</tool_call>", RESULT_OPENER, RESULT_CLOSER),
            streams=True,
        ),
    ),
    "mistral_with_ids": ToolFormat(
        ("[TOOL_CALLS]", "[CALL_ID]"),
        replace(_MISTRAL, head="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
        _MISTRAL_BLOCKS,
        ids="nine characters",
    ),
    "mistral": ToolFormat(("[TOOL_CALLS]", "[ARGS]"), _MISTRAL, _MISTRAL_BLOCKS),
    "mistral_nemo": ToolFormat(
        ("[TOOL_CALLS]",),
        JsonObjects(
            before="[TOOL_CALLS][",
            head=_CALL,
            tail=', "id": "{id}"}',
            between=", ",
            after="]",
            starts=("[TOOL_CALLS]",),
        ),
        ids="nine characters",
    ),
    "lfm2": ToolFormat(
        ("<|tool_call_start|>",),
        Pythonic(
            before="<|tool_call_start|>[",
            after="]<|tool_call_end|>",
            starts=("<|tool_call_start|>",),
            stray_markers=("<|tool_call_end|>",),
        ),
    ),
    "llama4": ToolFormat(
        ("[func_name",),
        Pythonic(
            before="[",
            after="]",
            bare="[",
            starts=("<|python_start|>",),
            stray_markers=("<|python_end|>",),
        ),
        stops=("<|eom|>", "<|eot|>", "<|eom_id|>", "<|eot_id|>"),
    ),
    "llama3": ToolFormat(
        ("ipython",),
        JsonObjects(
            head='{"name": "{name}", "parameters": ',
            tail="}",
            between="; ",
            bare="{",
            starts=("<|python_tag|>",),
            streams=True,
        ),
        stops=("<|eom_id|>", "<|eot_id|>"),
        calls_per_turn="one",
    ),
    "granite3": ToolFormat(("<|tool_call|>", "<|start_of_role|>"), _GRANITE),
    "phi4_mini": ToolFormat(
        ("<|/tool|>",),
        replace(
            _GRANITE,
            after="]<|/tool_call|>",
            starts=("<|tool_call|>", "functools["),
            stray_markers=("<|/tool_call|>",),
        ),
        stops=("<|end|>",),
        tools_in_system_turn=True,
        result_role="tool_response",
    ),
}
# A model whose template has none of the formats is told in its prompt to use this one.
FALLBACK = "hermes"


def format_of(template: str) -> str | None:
    """Returns the name of the format that a chat template's source uses, or None."""
    for name, form in FORMATS.items():
        if all(text in template for text in form.signature):
            return name
    return None
