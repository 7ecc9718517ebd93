"""Whole requests over a real engine, against transformers where it has an answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from support.checkpoints import tiny_tokenizer
from support.replies import CHAT, COMPLETIONS, chunks, joined, post, whole

TOKENIZER = tiny_tokenizer()
PROMPT = "the rain on the hill"
LETTERS = {str(TOKENIZER.convert_tokens_to_ids(piece)): 100 for piece in ("th", "te", "an", "os")}
both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)


def logprobs_of(oracle, tokens):
    return oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def both_ways(server, route, **body):
    """The whole reply, once the stream is known to add up to it."""
    body = {"seed": 1, "max_tokens": 24, "return_token_ids": True} | body
    reply = whole(server, route, **body)
    *found, last = chunks(server, route, stream_options={"include_usage": True}, **body)
    assert joined(found) == reply["choices"]
    assert last["choices"] == [] and not any("usage" in chunk for chunk in found)
    assert last["usage"]["total_tokens"] == reply["usage"]["total_tokens"]
    return reply


def test_a_greedy_completion_equals_transformers(live, oracle):
    prompt = TOKENIZER.encode(PROMPT)
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=24)[0, len(prompt) :].tolist()
    (choice,) = both_ways(live, COMPLETIONS, prompt=PROMPT, temperature=0)["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (prompt, expected)
    assert choice["text"] == TOKENIZER.decode(expected, skip_special_tokens=True)


@both_routes
def test_samples_differ_repeat_and_count_the_prompt_once(live, route):
    reply = both_ways(live, route, n=6, logit_bias={"2": 3})
    answers = [choice["token_ids"] for choice in reply["choices"]]
    assert len({tuple(answer) for answer in answers}) == 6
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop", "length"}
    prompt = reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["usage"]["completion_tokens"] == sum(map(len, answers))


def test_each_sample_has_its_own_temperature(live):
    cold, hot, cold_again = both_ways(live, CHAT, n=3, temperature=[0, 2, 0])["choices"]
    assert cold["token_ids"] == cold_again["token_ids"] != hot["token_ids"]


@both_routes
def test_one_token_or_an_immediate_eos_is_a_normal_reply(live, route):
    one = both_ways(live, route, max_tokens=1, ignore_eos=True)
    assert (one["choices"][0]["finish_reason"], one["usage"]["completion_tokens"]) == ("length", 1)
    (choice,) = both_ways(live, route, logit_bias={"2": 100})["choices"]
    assert (text_of(choice), choice["finish_reason"], choice["token_ids"]) == ("", "stop", [2])
    (choice,) = both_ways(live, route, logit_bias={"2": 100}, min_tokens=3)["choices"]
    assert choice["token_ids"].index(2) == 3


def test_each_prompt_of_a_list_is_answered_as_if_alone(live):
    prompts = ["a", PROMPT, "other"]
    reply = both_ways(live, COMPLETIONS, prompt=prompts, n=2)
    alone = [both_ways(live, COMPLETIONS, prompt=prompt, n=2) for prompt in prompts]
    assert [c["text"] for c in reply["choices"]] == [c["text"] for a in alone for c in a["choices"]]
    assert reply["usage"]["total_tokens"] == sum(each["usage"]["total_tokens"] for each in alone)
    unseeded = whole(live, COMPLETIONS, prompt=["a", "a"], max_tokens=16, ignore_eos=True)
    assert unseeded["choices"][0]["text"] != unseeded["choices"][1]["text"]


@both_routes
def test_a_stop_string_that_starts_inside_a_token_is_never_sent(live, route):
    text = text_of(both_ways(live, route, logit_bias=LETTERS)["choices"][0])
    stop = text[21:27]
    (choice,) = both_ways(live, route, logit_bias=LETTERS, stop=stop)["choices"]
    assert (text_of(choice), choice["finish_reason"]) == (text[: text.index(stop)], "stop")
    (choice,) = both_ways(live, route, logit_bias=LETTERS, stop=text[-3:] + "!")["choices"]
    assert (text_of(choice), choice["finish_reason"]) == (text, "length")


def test_batched_requests_each_end_at_their_own_stops(live):
    free = both_ways(live, COMPLETIONS, logit_bias=LETTERS)["choices"][0]
    text, ids = free["text"], free["token_ids"]
    stops = [{"stop": text[9:15]}, {"stop_token_sequences": [ids[8:12]]}, {}]
    stops += [{"stop_token_ids": [ids[3]]}]

    def ask(stop):
        return both_ways(live, COMPLETIONS, logit_bias=LETTERS, **stop)["choices"][0]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, stops))
    assert together == list(map(ask, stops))
    assert [choice["finish_reason"] for choice in together] == ["stop", "stop", "length", "stop"]
    assert together[1]["token_ids"][-4:] == ids[8:12]
    assert together[3]["token_ids"] == ids[: ids.index(ids[3]) + 1]


@pytest.mark.parametrize(("max_tokens", "text"), [(6, "🙂"), (4, "\ufffd")])
def test_a_character_that_spans_tokens_is_whole_unless_the_limit_cuts_it(live, max_tokens, text):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "🙂"}}}
    reply = both_ways(live, CHAT, response_format=form, max_tokens=max_tokens, logprobs=True)
    (choice,) = reply["choices"]
    assert text_of(choice).strip('"') == text
    data = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
    assert data == '"🙂"'.encode()[:max_tokens]


def test_chat_logprobs_equal_a_plain_forward_pass(live, oracle):
    reply = both_ways(live, CHAT, logprobs=True, top_logprobs=3, ignore_eos=True)
    prompt, (choice,) = reply["prompt_token_ids"], reply["choices"]
    rows = logprobs_of(oracle, prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    entries = choice["logprobs"]["content"]
    for row, token, entry in zip(rows, choice["token_ids"], entries, strict=True):
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=2e-2)
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert top == pytest.approx(row.topk(3).values.tolist(), abs=2e-2)


@pytest.mark.parametrize("form", ["text", "ids", "texts", "lists of ids", "near the limit"])
def test_echo_scores_every_prompt_token_even_with_a_warm_cache(live, oracle, form):
    texts = ["x" * 2048] if form == "near the limit" else [PROMPT * 3, "é"]
    ids = [TOKENIZER.encode(text) for text in texts]
    prompt = {"text": texts[0], "ids": ids[0], "lists of ids": ids}.get(form, texts)
    whole(live, COMPLETIONS, prompt=ids[0][:-1], max_tokens=1)
    reply = both_ways(live, COMPLETIONS, prompt=prompt, echo=True, max_tokens=0, logprobs=1)
    assert reply["usage"]["completion_tokens"] == 0
    for choice, text, tokens in zip(reply["choices"], texts, ids, strict=False):
        first, *rest = choice["logprobs"]["token_logprobs"]
        expected = logprobs_of(oracle, tokens)[range(len(tokens) - 1), tokens[1:]]
        assert (choice["text"], first) == (text, None)
        assert rest == pytest.approx(expected.tolist(), abs=2e-2)


def test_text_offsets_point_at_each_token_through_prompt_and_answer(live):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "logit_bias": LETTERS, "n": 2}
    for choice in both_ways(live, COMPLETIONS, **body)["choices"]:
        logprobs = choice["logprobs"]
        assert "".join(logprobs["tokens"]) == choice["text"]
        for at, offset in enumerate(logprobs["text_offset"]):
            assert offset == len("".join(logprobs["tokens"][:at]))
        assert logprobs["top_logprobs"][-1] == {
            logprobs["tokens"][-1]: logprobs["token_logprobs"][-1]
        }


def test_beams_come_back_best_first_with_the_scores_of_transformers(live, oracle):
    prompt = TOKENIZER.encode(PROMPT)
    expected = oracle.generate(
        torch.tensor([prompt]),
        num_beams=4,
        num_return_sequences=3,
        max_new_tokens=8,
        output_scores=True,
        return_dict_in_generate=True,
    )
    choices = both_ways(live, COMPLETIONS, prompt=prompt, beam_width=4, n=3, max_tokens=8)[
        "choices"
    ]
    assert [c["token_ids"] for c in choices] == expected.sequences[:, len(prompt) :].tolist()
    scores = expected.sequences_scores.tolist()
    assert [choice["score"] for choice in choices] == pytest.approx(scores, abs=2e-2)


def test_one_beam_streams_with_stops_and_logprobs_and_retracts_nothing(live):
    body = {"beam_width": 3, "logprobs": True, "top_logprobs": 1, "max_tokens": 40}
    (free,) = both_ways(live, CHAT, **body)["choices"]
    assert len(chunks(live, CHAT, **body)) > 1
    logprobs = [entry["logprob"] for entry in free["logprobs"]["content"]]
    assert free["score"] == pytest.approx(sum(logprobs) / len(logprobs), abs=1e-4)
    stop = next(letter for letter in text_of(free)[5:] if letter.isascii())
    assert stop not in text_of(both_ways(live, CHAT, stop=stop, **body)["choices"][0])


def test_only_an_equal_salt_reuses_the_cache(live):
    def cached(salt):
        reply = whole(live, COMPLETIONS, prompt=[7] * 40, max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", "a", None)] == [0, 0, 32, 0]


def test_a_prediction_is_counted_in_usage_and_leaves_the_answer_alone(live):
    text = "the rain on the hill is nothing other than a trial to the old road"
    form = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}
    prediction = {"type": "content", "content": [{"type": "text", "text": f'"{text}"'}]}
    body = {"response_format": form, "max_tokens": 99}
    predicted = both_ways(live, CHAT, prediction=prediction, **body)
    plain = both_ways(live, CHAT, speculative=False, **body)
    assert predicted["choices"] == plain["choices"]
    assert predicted["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0
    assert "completion_tokens_details" not in plain["usage"]


@pytest.mark.parametrize(
    "body",
    [{"temperature": 5e-324}, {"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_each_sampling_field_at_its_extreme_is_greedy(live, body):
    (greedy,) = both_ways(live, CHAT, temperature=0)["choices"]
    assert both_ways(live, CHAT, **body)["choices"] == [greedy]


ONE_TOKEN = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}


@pytest.mark.parametrize(
    "body",
    [
        {"top_k": 2**31 - 1, "seed": -(2**63), "temperature": 100, "repetition_penalty": 0.01},
        {"beam_width": 3, "n": 2, "echo": True, "logprobs": 2, "max_tokens": 0},
        {"beam_width": 64, "n": 64, "min_tokens": 3, "length_penalty": -10},
        {"beam_width": 2, "prediction": {"type": "content", "content": "abc"}, "echo": True},
        {"prompt": [5], "echo": True, "logprobs": 20, "max_tokens": 0, "n": 3},
        {"response_format": ONE_TOKEN, "min_tokens": 3, "ignore_eos": True},
        {"response_format": ONE_TOKEN, "min_tokens": 3, "stop_token_ids": TOKENIZER.encode("7")},
        {"response_format": ONE_TOKEN, "echo": True, "max_tokens": 0},
    ],
)
def test_features_that_meet_at_their_edges_are_answered_or_refused(live, body):
    body = {"max_tokens": 4} | body
    if post(live, COMPLETIONS, **body).status_code != 400:
        assert len(both_ways(live, COMPLETIONS, **body)["choices"]) == body.get("n", 1)
