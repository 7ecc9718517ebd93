"""How much of a tool loop's prompt and answer the next prompt repeats, for each chat template.

    python tests/bench/conformance/template_reuse.py FOLDER_OF_JINJA_FILES

The answers are scripted in each template's format, and go through the parser into the history.
"""

import sys
from pathlib import Path

from prefixserve.router.frontend.conversation import Conversation
from prefixserve.router.frontend.options.validation import validated
from prefixserve.router.frontend.templates.chat_template import ChatTemplate
from prefixserve.router.frontend.templates.tokenizer import Tokenizer
from prefixserve.router.frontend.tools.dialect import Dialect
from prefixserve.router.frontend.tools.formats import format_of
from prefixserve.router.frontend.tools.parsing import ChoiceParser
from prefixserve.router.frontend.tools.reasoning import Thinking
from prefixserve.workers.common.protocol.errors import InvalidRequest

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.formats import byte_tokenizer, read

PROPERTIES = {"line": {"type": "integer"}, "path": {"type": "string"}}
FUNCTION = {"name": "read_file", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM = {"role": "system", "content": "You are a careful programmer."}
USER = {"role": "user", "content": "Why does the build fail?"}
THOUGHT, ROUNDS = "I should read the file.", 3


def conversation_of(messages):
    return validated(Conversation, {"messages": messages, "tools": TOOLS})


def shared(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def loop(template, dialect):
    """The last prompt and answer, the share of them that is repeated, and what is not."""
    messages, reused, total, lost = [SYSTEM, USER], 0, 0, ""
    prompt = template.render(conversation_of(messages), {})
    for at in range(ROUNDS):
        thinking = dialect.thinking(prompt, None)
        function = {"name": "read_file", "arguments": {"line": at, "path": "build.py"}}
        calls = dialect.form.syntax.write([{"id": f"a1B2c3D4{at}", "function": function}])
        answer = reasoning(template, dialect, thinking) + calls
        result = read(
            ChoiceParser(dialect, thinking, conversation_of(messages).tool_use()), [answer]
        )
        ((name, arguments),), (id,) = result.calls, result.ids
        call = {"id": id, "function": {"name": name, "arguments": arguments}}
        messages += [
            {"role": "assistant", "reasoning": result.reasoning, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": f"line {at}"},
        ]
        last, prompt = prompt + answer, template.render(conversation_of(messages), {})
        if f"read_file:{at}" in prompt:  # Kimi numbers its calls as its template does
            last = last.removesuffix(answer) + answer.replace("read_file:0", f"read_file:{at}")
        same = shared(last, prompt)
        reused, total = reused + same, total + len(last)
        if same < len(last) and not lost:
            lost = f"{last[same : same + 30]!r} became {prompt[same : same + 30]!r}"
    return messages, reused / total, lost


def reasoning(template, dialect, thinking):
    """With the white space that the template puts round it, which is how its model was trained."""
    if thinking is Thinking.OVER:
        return ""
    call = {"id": "1", "function": {"name": "read_file"}}
    turn = {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [call]}
    shown = template.render(conversation_of([SYSTEM, USER, turn]), {})
    prompt = template.render(conversation_of([SYSTEM, USER]), {})
    before, found, after = shown.partition(THOUGHT)
    block = dialect.block
    if not found:
        return THOUGHT + block.closer if thinking is Thinking.OPEN else ""
    start = before[shared(before, prompt) :] if thinking is Thinking.POSSIBLE else ""
    if thinking is Thinking.POSSIBLE and block.opener not in start:
        start = block.opener + before.rpartition(block.opener)[2]
    end, closer, rest = after.partition(block.closer)
    space = rest[: len(rest) - len(rest.lstrip("\n"))]
    return (
        start + THOUGHT + end + closer + ("" if dialect.form.syntax.before[:1] == "\n" else space)
    )


def takes_awkward_history(template, messages):
    """Two user turns, late system messages, and a user turn straight after a result."""
    late = [{"role": "system", "content": f"Reminder {at}."} for at in range(2)]
    history = [SYSTEM, USER, USER, late[0], *messages[2:], late[1], USER]
    try:
        prompt = template.render(conversation_of(history), {})
    except InvalidRequest as error:
        return error.message
    places = [prompt.find(each) for each in (USER["content"], "Reminder 0", "line 2", "Reminder 1")]
    return "yes" if places == sorted(places) and SYSTEM["content"] in prompt else "out of place"


def main(folder):
    print(
        "| Template | Format | Reused | First difference | Awkward history |\n|---|---|---|---|---|"
    )
    for path in sorted(Path(folder).glob("*.jinja"), key=lambda path: path.name.lower()):
        pretrained = byte_tokenizer()
        pretrained.chat_template = source = path.read_text("utf-8-sig")
        template = ChatTemplate(pretrained, "auto")
        dialect = Dialect(template.tool_format, Tokenizer(pretrained), source)
        messages, share, lost = loop(template, dialect)
        awkward = takes_awkward_history(template, messages)
        print(f"| {path.stem} | {format_of(source)} | {share:.1%} | {lost} | {awkward} |")


if __name__ == "__main__":
    main(sys.argv[1])
