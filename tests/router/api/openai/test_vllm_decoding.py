"""vLLM's `logprob_token_ids`, `repetition_detection` and `structural_tag`, on a real engine."""

import json
import random

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from prefixserve.workers.common.protocol.requests import Repetition
from prefixserve.workers.engine.sampling.repetition import RepetitionDetector
from support.checkpoints import VOCABULARY, tiny_tokenizer
from support.local import local_server
from support.replies import CHAT, COMPLETIONS, post, refusal, whole

TOKENIZER = tiny_tokenizer()
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TAGS = {
    "triggers": ["<f=", "<|im_start|>"],
    "structures": [
        {"begin": "<f=a>", "schema": DIGIT, "end": "</f>"},
        {"begin": "<f={id}>", "schema": {"type": "boolean"}, "end": "</f>"},
        {"begin": "<|im_start|>c", "schema": {"type": "null"}, "end": "!"},
    ],
}


@pytest.fixture(scope="module")
def server(tiny_model):
    with local_server(tiny_model, requests={"bounds": {"logprobs": VOCABULARY}}) as server:
        yield server


def test_listed_tokens_have_the_logprobs_that_the_whole_vocabulary_shows(server):
    request = {"max_tokens": 6, "seed": 1, "logprobs": True, "return_tokens_as_token_ids": True}

    def alternatives(**fields):
        [choice] = whole(server, CHAT, **request, **fields)["choices"]
        rows = [entry["top_logprobs"] for entry in choice["logprobs"]["content"]]
        named = [{each["token"]: each["logprob"] for each in row} for row in rows]
        return choice["message"]["content"], named

    text, everything = alternatives(top_logprobs=VOCABULARY)
    _, listed = alternatives(logprob_token_ids=[30, 7])
    for row, whole_row in zip(listed, everything, strict=True):
        expected = {name: whole_row[name] for name in ("token_id:30", "token_id:7")}
        assert row == pytest.approx(expected, abs=1e-5)
    drafted = {"prediction": {"type": "content", "content": text}}
    assert alternatives(logprob_token_ids=[30, 7], **drafted)[1] == listed
    completion = whole(server, COMPLETIONS, **request | {"logprobs": 0}, logprob_token_ids=[30, 7])
    assert completion["choices"][0]["logprobs"]["top_logprobs"][0].keys() >= listed[0].keys()
    for wrong in ({"logprob_token_ids": [7]}, {"logprob_token_ids": [10**6], "logprobs": True}):
        assert refusal(post(server, CHAT, **wrong)).param == "logprob_token_ids"


def test_the_detector_agrees_with_a_search_of_the_whole_answer():
    rng = random.Random(0)
    for _ in range(200):
        least, count = rng.randint(1, 3), rng.randint(2, 3)
        sizes = range(least, least + rng.randint(1, 3))
        detector, tokens = RepetitionDetector(Repetition(least, sizes[-1], count)), []
        for token in rng.choices(range(2), k=20):
            tokens.append(token)
            repeats = (
                len(tokens) >= size and tokens[-size * count :] == tokens[-size:] * count
                for size in sizes
            )
            assert detector.add(token) == any(repeats)


@pytest.mark.parametrize(("min_tokens", "length"), [(0, 4), (6, 6)])
def test_a_repeating_answer_is_cut_short(server, min_tokens, length):
    detection = {"max_pattern_size": 3, "min_count": 4}
    fields = {"allowed_token_ids": [30], "max_tokens": 20, "min_tokens": min_tokens, "n": 2}
    reply = whole(server, COMPLETIONS, repetition_detection=detection, **fields)
    assert reply["usage"]["completion_tokens"] == 2 * length
    for choice in reply["choices"]:
        assert (choice["finish_reason"], choice["stop_reason"]) == ("length", "repetition_detected")


def test_a_trigger_must_go_on_as_one_of_its_structures(api, script):
    whole(api, CHAT, response_format={"type": "structural_tag", **TAGS})
    whole(api, COMPLETIONS, structured_outputs={"structural_tag": json.dumps(TAGS)})
    for request in script.requests:
        matcher = LLMatcher(from_tokenizer(TOKENIZER), request.grammar, log_level=0)

        def accepts(text, matcher=matcher):
            tokens = [*TOKENIZER.encode(text), TOKENIZER.eos_token_id]
            return matcher.validate_tokens(tokens) == len(tokens)

        right = ["a < b", "So <f=a>3</f> and <f={id}>true</f>.", "Hm<|im_start|>cnull!"]
        wrong = ["<f=a>true</f>", "So <f=b>3</f>", "<f=a>3", "<f=a>3</f><f=", "<|im_start|>d"]
        assert list(filter(accepts, right + wrong)) == right
        assert TOKENIZER.convert_tokens_to_ids("<|im_start|>") in request.shown_ids
    untriggered = {"type": "structural_tag", **TAGS, "triggers": ["<f="]}
    assert "triggers" in refusal(post(api, CHAT, response_format=untriggered)).message
