"""What a template is given in place of the schemas and efforts that it cannot show."""

import pytest

from prefixserve.router.frontend.conversation import Conversation, Message
from support.tool_schemas import SCHEMAS, lost_words, prompt_with, template_of

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
# It shows only top-level parameters, skips one name, and fails at a list of types.
LOSSY = (
    "{% for tool in tools or () %}{{ tool.function.name }}: {{ tool.function.description }} ("
    "{% for name, p in tool.function.parameters.properties | items if name != 'description' %}"
    "{{ name }} {{ p.type + ' ' if p.type }}{{ p.description }};{% endfor %}) <tool_call>"
    "{% endfor %}" + TURNS
)


def test_every_parameter_reaches_the_prompt_of_a_template_that_loses_some():
    template = template_of(LOSSY)
    assert {name: words for name in SCHEMAS if (words := lost_words(template, name))} == {}


def test_a_tool_that_loses_nothing_is_left_alone_beside_one_that_fails():
    prompt = prompt_with(template_of(LOSSY), SCHEMAS["plain"], SCHEMAS["nullable"])
    assert prompt.startswith("f0: w_does (w_a string w_text;) <tool_call>f1: w_does These")


def test_a_template_that_prints_json_gets_the_tools_as_they_are():
    template = template_of("{{ tools | tojson }}<tool_call>" + TURNS)
    assert "JSON Schema" not in prompt_with(template, *SCHEMAS.values())


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (
            "{% if reasoning_effort is defined and reasoning_effort not in ['low', 'medium', "
            "'xhigh'] %}{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}",
            "low low low medium xhigh xhigh xhigh",
        ),
        ("{{ reasoning_effort }} <|channel|>", "low low low medium high high high"),
        (
            "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'usual' }}",
            "usual low low usual high high high",
        ),
        ("{{ reasoning_effort }}", "none minimal low medium high xhigh max"),
    ],
)
def test_an_effort_that_is_not_listed_becomes_the_nearest(source, shown):
    template = template_of(f"{source} {TURNS}")
    chat = Conversation(messages=[Message(role="user", content="Go.")])
    efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    prompts = [template.render(chat, {"reasoning_effort": effort}) for effort in efforts]
    assert [prompt.split()[0] for prompt in prompts] == shown.split()
