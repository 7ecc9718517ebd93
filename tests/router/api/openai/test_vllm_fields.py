"""The fields that vLLM adds to OpenAI's, over a real engine."""

import json
import re

import pytest
import torch
import transformers

from support.api_server import ApiServer, generating_model
from support.checkpoints import tiny_tokenizer
from support.replies import CHAT, COMPLETIONS, chunks, joined, post, refusal, whole

TOKENIZER = tiny_tokenizer()
PROMPT = "the rain on the hill"
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 24, "return_token_ids": True}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)


def continued(oracle, **options):
    prompt = TOKENIZER.encode(PROMPT)
    tokens = oracle.generate(torch.tensor([prompt]), max_new_tokens=24, **options)
    return tokens[0, len(prompt) :].tolist()


def choice_of(live, **body):
    (choice,) = whole(live, COMPLETIONS, **GREEDY | body)["choices"]
    assert joined(chunks(live, COMPLETIONS, **GREEDY | body)) == [choice]
    return choice


def text_of(reply):
    (choice,) = reply["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def test_allowed_tokens_are_chosen_among_as_by_transformers(live, oracle):
    allowed = list(range(40, 90))
    expected = continued(oracle, prefix_allowed_tokens_fn=lambda *_: allowed)
    assert expected != continued(oracle)
    assert choice_of(live, allowed_token_ids=allowed)["token_ids"] == expected


def test_bad_words_are_avoided_as_by_transformers_even_when_drafted(live, oracle):
    letters = TOKENIZER.convert_tokens_to_ids(list("qzj"))
    only = {"prefix_allowed_tokens_fn": lambda *_: letters}
    plain = TOKENIZER.decode(continued(oracle, **only))
    for words in [plain[0]], [plain[:2]], [plain[1:4], plain[-2:]]:
        runs = [TOKENIZER.encode(word, add_special_tokens=False) for word in words]
        choice = choice_of(live, allowed_token_ids=letters, bad_words=words)
        assert choice["token_ids"] == continued(oracle, bad_words_ids=runs, **only)
        assert not any(word in choice["text"] for word in words)
        for text in plain, choice["text"]:
            prediction = {"type": "content", "content": text}
            drafted = choice_of(
                live, allowed_token_ids=letters, bad_words=words, prediction=prediction
            )
            assert drafted == choice


def test_bad_words_narrow_a_grammar(live):
    first = choice_of(live, guided_choice=["q", "z"])["text"]
    assert {first, choice_of(live, guided_choice=["q", "z"], bad_words=[first])["text"]} == {*"qz"}


def test_a_stop_can_stay_in_the_text(live):
    letters = {"allowed_token_ids": TOKENIZER.convert_tokens_to_ids(list("qzjxk"))}
    letters |= {"temperature": 5, "seed": 1}
    plain = choice_of(live, **letters)
    text, kept = plain["text"], letters | {"include_stop_str_in_output": True}
    stop, token = text[9:12], plain["token_ids"][5]
    assert choice_of(live, stop=stop, **kept)["text"] == text[: text.index(stop) + 3]
    end = plain["token_ids"].index(token) + 1
    assert choice_of(live, stop_token_ids=[token], **kept)["text"] == text[:end]


def test_special_tokens_can_be_shown(live):
    special = {"allowed_token_ids": [TOKENIZER.convert_tokens_to_ids("<|im_start|>")]}
    assert choice_of(live, **special)["text"] == ""
    shown = choice_of(live, skip_special_tokens=False, **special)
    assert shown["text"] == "<|im_start|>" * 24


def test_the_start_token_can_be_left_out_or_added(tiny_model, script):
    with ApiServer(generating_model(tiny_model, script, start_token_id=7)) as server:
        for wanted in None, True, False:
            whole(server, COMPLETIONS, add_special_tokens=wanted)
    usual, added, bare = (request.prompt for request in script.requests)
    assert usual == added == [7, *bare]


@both_routes
def test_prompt_logprobs_equal_transformers_and_leave_the_answers_alone(live, oracle, route):
    reply = whole(live, route, prompt_logprobs=3, max_tokens=2, return_token_ids=True, n=2)
    holder = reply if route == CHAT else reply["choices"][1]
    prompt, (nothing, *rows) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    expected = oracle(torch.tensor([prompt])).logits[0].log_softmax(-1)
    assert nothing is None and reply["choices"][0]["logprobs"] is None
    for token, row, logprobs in zip(prompt[1:], rows, expected[:-1], strict=True):
        best = logprobs.topk(3).indices.tolist()
        assert {int(key) for key in row} == {token, *best}
        assert [row[str(each)]["rank"] for each in best] == [1, 2, 3]
        assert row[str(token)]["logprob"] == pytest.approx(logprobs[token].item(), abs=2e-2)


def test_echo_and_prompt_logprobs_each_get_their_own_count(live):
    choice = choice_of(live, echo=True, logprobs=1, prompt_logprobs=4)
    assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} <= {1, 2}
    assert {len(row) for row in choice["prompt_logprobs"][1:]} <= {4, 5}


def test_tokens_can_be_named_by_id(live):
    choice = choice_of(live, logprobs=2, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["tokens"] == [f"token_id:{each}" for each in choice["token_ids"]]
    body = {"logprobs": True, "return_tokens_as_token_ids": True, "return_token_ids": True}
    (choice,) = whole(live, CHAT, max_tokens=1, **body)["choices"]
    assert choice["logprobs"]["content"][0]["token"] == f"token_id:{choice['token_ids'][0]}"


@both_routes
@pytest.mark.parametrize(
    ("form", "value", "holds"),
    [
        ("choice", ["red", "green"], lambda text: text in ("red", "green")),
        ("regex", r"[a-c]{3}\d", lambda text: re.fullmatch(r"[a-c]{3}\d", text)),
        ("json", SCHEMA, lambda text: json.loads(text) in ({"a": 1}, {"a": 2})),
        ("json", json.dumps(SCHEMA), lambda text: json.loads(text) in ({"a": 1}, {"a": 2})),
        ("grammar", 'root ::= "a" ("b" | "c")', lambda text: text in ("ab", "ac")),
    ],
)
def test_each_form_of_structured_output_holds_under_both_names(live, route, form, value, holds):
    usual = {"seed": 3, "max_tokens": 120}
    text = text_of(whole(live, route, structured_outputs={form: value}, **usual))
    assert holds(text)
    assert text_of(whole(live, route, **{f"guided_{form}": value}, **usual)) == text


def test_a_request_id_names_the_response_and_not_the_request(api, script):
    replies = [post(api, CHAT, request_id="mine") for _ in range(2)]
    assert {(each.json()["id"], each.headers["x-request-id"]) for each in replies} == {
        ("chatcmpl-mine", "mine")
    }
    assert len({request.id for request in script.requests}) == 2
    assert post(api, CHAT, request_id="mine", model="absent").headers["x-request-id"] == "mine"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"bad_words": ["a"], "beam_width": 2}, "bad_words"),
        ({"bad_words": ["q" * 100]}, "bad_words[0]"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, "structured_outputs"),
        ({"request_id": "two\nlines"}, "request_id"),
    ],
)
def test_a_bad_value_is_refused_by_name(api, body, param):
    assert refusal(post(api, COMPLETIONS, **body)).param == param
