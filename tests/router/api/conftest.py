import pytest

from support.api_server import ApiServer, generating_model
from support.scripted import Scripted

THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or () %}{{ '\n' if m.content or not loop.first }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def _thinker(tiny_model, tmp_path_factory):
    template, generator = tmp_path_factory.mktemp("template") / "chat.jinja", Scripted()
    template.write_text(THINKING_TEMPLATE)
    with ApiServer(generating_model(tiny_model, generator, chat_template=str(template))) as server:
        server.script = generator
        yield server


@pytest.fixture
def thinker(_thinker):
    """A server whose model can reason, and says its `script`."""
    _thinker.script.reset()
    return _thinker
