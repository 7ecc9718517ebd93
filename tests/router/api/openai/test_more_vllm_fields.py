"""vLLM's fields that shape a chat's prompt or reply, and those that are refused."""

import pytest

from prefixserve.router.api.openai.chat import ChatBody
from prefixserve.router.frontend.options.unsupported import unsupported_fields
from support.api_server import ApiServer, generating_model
from support.checkpoints import tiny_tokenizer
from support.replies import CHAT, COMPLETIONS, HELLO, chunks, joined, post, refusal, whole

TOKENIZER = tiny_tokenizer()


def message_of(server, **body):
    [choice] = whole(server, CHAT, **body)["choices"]
    assert joined(chunks(server, CHAT, **body))[0]["message"] == choice["message"]
    return choice["message"]


def test_reasoning_has_both_names_unless_it_is_left_out(thinker):
    thinker.script.script = list("<think>One</think>Two")
    answer = {"role": "assistant", "content": "Two"}
    assert message_of(thinker) == answer | {"reasoning": "One", "reasoning_content": "One"}
    assert message_of(thinker, include_reasoning=False) == answer


def test_echo_repeats_only_an_assistants_last_message(api, script):
    script.script = ["b"]
    started = {"messages": [*HELLO, {"role": "assistant", "content": "a"}]}
    assert message_of(api, **started, continue_final_message=True, echo=True)["content"] == "ab"
    assert message_of(api, echo=True)["content"] == "b"


def test_the_prompts_text_is_returned_once(api):
    expected = TOKENIZER.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert whole(api, CHAT, return_prompt_text=True)["prompt_text"] == expected
    first, *rest = chunks(api, CHAT, return_prompt_text=True)
    assert first["prompt_text"] == expected and not any("prompt_text" in each for each in rest)


def test_documents_reach_a_template_that_shows_them_and_are_otherwise_refused(
    api, script, tiny_model
):
    documents = [{"title": "Bees", "text": "They hum."}]
    assert refusal(post(api, CHAT, documents=documents)).param == "documents"
    template = "{% for d in documents or () %}{{ d.text }}{% endfor %}{{ messages[0].content }}"
    with ApiServer(generating_model(tiny_model, script, chat_template=template)) as server:
        whole(server, CHAT, documents=documents)
    assert TOKENIZER.decode(script.last.prompt) == "They hum.Hello"


def test_a_huge_prompt_can_keep_its_start(api, script):
    text = "the cat sat " + "on a mat " * 200_000
    whole(api, COMPLETIONS, prompt=text, truncate_prompt_tokens=5, truncation_side="right")
    assert list(script.last.prompt) == TOKENIZER.encode(text[:200])[:5]


@pytest.mark.parametrize(
    ("prompt", "opener"), [("a", "<think>"), ("a<think>", ""), ("a<think>So", "")]
)
def test_a_completions_thinking_budget_follows_its_prompt(thinker, prompt, opener):
    whole(thinker, COMPLETIONS, prompt=prompt, thinking_token_budget=3)
    budget = thinker.script.last.thinking
    assert (budget.tokens, budget.opener) == (3, opener)


def test_an_unsupported_field_is_refused_by_name_unless_it_asks_for_nothing(api):
    reasons = unsupported_fields(ChatBody)
    assert {"chat_template", "watermarking"} <= reasons.keys()
    whole(api, CHAT, **dict.fromkeys(reasons) | {"watermarking": False, "mm_payload": "tensors"})
    for name, reason in reasons.items():
        error = refusal(post(api, CHAT, **{name: "x"}))
        assert (error.param, error.message) == (name, f"{name} is not supported: {reason}.")
