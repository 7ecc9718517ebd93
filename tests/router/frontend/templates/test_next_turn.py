"""A recurrent model's chats over HTTP, with a template that drops past reasoning."""

from itertools import takewhile

import pytest

from support.checkpoints import HYBRID, save_tiny_model, tiny_tokenizer
from support.local import local_server

BLOCK = 16
# As in Qwen's, reasoning shows only after the last question. A token here is about a character.
TEMPLATE = """
{%- set last = namespace(question=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' and loop.index > last.question and drops %}
    {{- '<reasoning that is long enough to fill blocks>' + (m.reasoning_content or '') }}
  {%- endif %}
  {{- m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if drops %}{{ '<reasoning that is long enough to fill blocks>' }}{% endif %}
{%- endif %}
"""
# Answers of digits, which tokenize again as they were sampled.
DIGITS = dict.fromkeys(map(str, tiny_tokenizer().convert_tokens_to_ids([*"0123456789"])), 100)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model = save_tiny_model(folder, **HYBRID)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with local_server(model) as server:
        yield server


def ask(server, messages, drops, salt):
    """Return the tokens that the worker has now seen, those that it reused, and the answer."""
    body = {"model": "tiny", "messages": messages, "chat_template_kwargs": {"drops": drops}}
    prompt = server.http.post("/tokenize", json=body).json()["tokens"]
    options = {"max_tokens": 50, "logit_bias": DIGITS, "seed": 1, "cache_salt": salt}
    reply = server.http.post("/v1/chat/completions", json=body | options).json()
    answer = reply["choices"][0]["message"]["content"]
    seen = prompt + tiny_tokenizer().encode(answer)
    return seen, reply["usage"]["prompt_tokens_details"]["cached_tokens"], answer


def shared_length(*texts):
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))))


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("drops", [True, False])
def test_a_turn_recomputes_at_most_two_blocks_before_it_departs_from_the_last(server, drops):
    messages, before = [], []
    for turn in range(6):
        messages.append(said("user", f"Question {turn}. " * (3 + turn)))
        seen, cached, answer = ask(server, messages, drops, salt=f"turns {drops}")
        departure = shared_length(before, seen)
        assert departure - 2 * BLOCK <= cached <= departure
        assert (len(before) - departure > 50) == (drops and turn > 0)
        assert answer == ask(server, messages, drops, salt=f"cold {drops} {turn}")[2]
        messages.append(said("assistant", answer))
        before = seen


def test_a_question_after_several_answers_resumes_before_the_first_of_them(server):
    """As after a run of tool calls, all of whose reasoning the template then drops."""
    messages = [said("user", "Look it up. " * 9), said("assistant", "I will. " * 9)]
    messages.append(said("system", "The result. " * 9))
    before, _, answer = ask(server, messages, True, salt="tools")
    messages += [said("assistant", answer), said("user", "Thanks.")]
    seen, cached, _ = ask(server, messages, True, salt="tools")
    departure = shared_length(before, seen)
    assert 0 < departure - 2 * BLOCK <= cached <= departure < len(before) - 200


def test_conversations_reuse_their_system_prompt_from_the_third_on(server):
    system = said("system", "Be brief, and be kind. " * 12)
    chats = [[system, said("user", f"{name} wants to know. " * 5)] for name in "ABCD"]
    seen, cached, _ = zip(*(ask(server, chat, True, "system") for chat in chats), strict=True)
    shared = shared_length(*seen) // BLOCK * BLOCK
    assert cached == (0, 0, shared, shared) and shared > 200
