"""What a worker is asked, given a request and a deployment's settings."""

import json
import shutil
from contextlib import contextmanager

import pytest
from pydantic import ValidationError

from prefixserve.configs.api import RequestSettings
from prefixserve.router.api.openai.chat import ChatBody
from prefixserve.router.api.openai.completions import CompletionBody
from prefixserve.workers.common.protocol.requests import Beams, Sampling, Stops
from support.api_server import ApiServer, generating_model
from support.checkpoints import tiny_tokenizer
from support.replies import CHAT, COMPLETIONS, HELLO, post, refusal, whole
from support.scripted import CONTEXT, Scripted

TOKENIZER = tiny_tokenizer()
both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


@pytest.fixture
def deployed(tiny_model, script):
    @contextmanager
    def serve(folder=tiny_model, **settings):
        with ApiServer(generating_model(folder, script, **settings)) as server:
            yield server

    return serve


@both_routes
def test_every_sampling_and_stop_field_reaches_the_worker(api, script, route):
    sampling = {"seed": 7, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.2}
    sampling |= {"frequency_penalty": 0.3, "presence_penalty": -0.4}
    stops = {"stop": ["a", "bc"], "stop_token_ids": [0, 9], "stop_token_sequences": [[0], [4, 0]]}
    others = {"n": 2, "temperature": [0, 1.5], "logit_bias": {"3": -100}, "speculative": False}
    whole(api, route, **sampling, **stops, **others, min_tokens=2, max_tokens=6, timeout=30)
    assert script.last.sampling == Sampling((0, 1.5), logit_bias={3: -100}, **sampling)
    assert script.last.stops == Stops(6, 2, frozenset({0, 2, 9}), ((0,), (4, 0)), ("a", "bc"))
    assert not script.last.speculative
    assert 0 < script.timeouts[-1] <= 30


def test_a_request_ends_at_eos_and_gets_its_own_seed(api, script):
    whole(api, COMPLETIONS, prompt=[5] * 48)
    whole(api, COMPLETIONS, prompt=[5] * 48, ignore_eos=True)
    first, second = script.requests
    assert first.stops == Stops(16, token_ids=frozenset({2}))
    assert second.stops.token_ids == frozenset()
    assert first.sampling.seed != second.sampling.seed and first.id != second.id


def test_without_max_tokens_a_chat_gets_all_that_fit_and_a_completion_16(api, script):
    whole(api, CHAT)
    assert script.last.stops.max_tokens == CONTEXT - len(script.last.prompt)
    whole(api, COMPLETIONS)
    assert script.last.stops.max_tokens == 16


def test_max_completion_tokens_overrides_max_tokens(api, script):
    whole(api, CHAT, max_tokens=9, max_completion_tokens=4.0)
    assert script.last.stops.max_tokens == 4
    assert refusal(post(api, CHAT, max_completion_tokens=CONTEXT)).param == "max_tokens"


@pytest.mark.parametrize(("route", "shape"), [(CHAT, ChatBody), (COMPLETIONS, CompletionBody)])
def test_null_in_any_optional_field_means_not_given(api, script, route, shape):
    optional = [name for name, field in shape.model_fields.items() if not field.is_required()]
    whole(api, route, **dict.fromkeys([*optional, "audio", "functions"]) | {"seed": 1})
    whole(api, route, seed=1, user="u", metadata={"a": "b"}, store=False, stop="")
    first, second = script.requests
    assert (first.sampling, first.stops) == (second.sampling, second.stops)


def test_the_forms_of_messages_that_clients_send_make_the_same_prompt(api, script):
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None, "audio": None},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    meant = [("system", "Be brief."), ("user", "a\nb"), ("assistant", ""), ("assistant", "No.")]
    whole(api, CHAT, messages=sent)
    assert script.last.prompt == TOKENIZER.apply_chat_template(
        [{"role": role, "content": text} for role, text in meant],
        add_generation_prompt=True,
        return_dict=False,
    )


@pytest.mark.parametrize(
    ("body", "param", "said"),
    [
        ({"temperature": [1, 1]}, "temperature", "2 values, but n is 1"),
        ({"temperature": [1], "n": 3}, "temperature", "1 values, but n is 3"),
        ({"temperature": [1, -1], "n": 2}, "temperature[1]", "-1, but it should be greater"),
        ({"temperature": "hot"}, "temperature", "'hot', but it should be a valid number"),
        ({"top_p": 1.5}, "top_p", "less than or equal to 1"),
        ({"n": 0}, "n", "greater than or equal to 1"),
        ({"n": True}, "n", "valid integer"),
        ({"n": 129}, "n", "at most 128"),
        ({"max_tokens": 0}, "max_tokens", "without echo"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "above max_tokens, 4"),
        ({"stop": [""]}, "stop[0]", "at least 1 character"),
        ({"stop_token_sequences": [4, 5]}, "stop_token_sequences", "use stop_token_ids"),
        ({"stop_token_sequences": 4}, "stop_token_sequences", "use stop_token_ids"),
        ({"stop_token_sequences": [[1], [320]]}, "stop_token_sequences[1]", "0 to 319"),
        ({"stop_token_ids": [320]}, "stop_token_ids", "token id 320"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "token id -1"),
        ({"logit_bias": {"the": 1}}, "logit_bias", "keys are token ids"),
        ({"temprature": 1}, "temprature", "Did you mean temperature?"),
        ({"stream_options": {"usage": True}}, "stream_options.usage", "unknown"),
        ({"response_format": {"type": "xml"}}, "response_format", "'json_schema'"),
        ({"beam_width": 2, "n": 3}, "n", "at most beam_width, 2"),
        ({"beam_width": 2, "presence_penalty": 1}, "presence_penalty", "beam search"),
        ({"beam_width": 2, "response_format": {"type": "json_object"}}, "use_beam_search", "off"),
    ],
)
@both_routes
def test_a_wrong_value_is_refused_by_name(api, script, route, body, param, said):
    error = refusal(post(api, route, stream=True, **body))
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert said in error.message
    assert not script.requests and api.operations.refusals == [400]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": [[1], [2**40]]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": ["a", "x" * CONTEXT]}, "prompt[1]"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]"),
    ],
)
def test_a_wrong_prompt_is_refused_before_any_work(api, script, route, body, param):
    assert refusal(post(api, route, **body)).param == param
    assert not script.requests


def test_a_streamed_prompt_that_is_too_long_gets_a_real_400_with_both_counts(api):
    for prompt in ([5] * 3000, "x" * 3000):
        error = refusal(post(api, COMPLETIONS, prompt=prompt, stream=True))
        assert "3000" in error.message and str(CONTEXT) in error.message


def test_truncation_keeps_the_end_of_the_prompt(api, script):
    prompt = [at % 300 for at in range(3000)]
    whole(api, COMPLETIONS, prompt=prompt, truncate_prompt_tokens=5)
    assert script.last.prompt == prompt[-5:]
    whole(api, COMPLETIONS, prompt=prompt, truncate_prompt_tokens=-1, max_tokens=48)
    assert script.last.prompt == prompt[-2000:]
    text = "the other tone " * 80_000
    reply = whole(api, COMPLETIONS, prompt=text, truncate_prompt_tokens=30, echo=True)
    assert script.last.prompt == TOKENIZER.encode(text[-300:])[-30:]
    assert reply["choices"][0]["text"] == TOKENIZER.decode(script.last.prompt) + "Hello there"


def test_beam_fields_reach_the_worker(api, script):
    whole(api, CHAT, use_beam_search=True, n=3)
    assert script.last.beams == Beams(3)
    whole(api, CHAT, beam_width=4, length_penalty=0, early_stopping="never", presence_penalty=0)
    assert script.last.beams == Beams(4, 0, "never")
    whole(api, CHAT, beam_width=4, use_beam_search=False)
    assert script.last.beams is None


def test_a_request_overrides_the_config_which_overrides_the_model(
    deployed, script, tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    own = {"do_sample": True, "temperature": 0.3, "top_k": 9, "top_p": 0.8, "eos_token_id": [2, 7]}
    (folder / "generation_config.json").write_text(json.dumps(own))
    defaults = {"top_k": 4, "top_p": 0.6, "max_tokens": 100, "stop": "END", "seed": 3}
    with deployed(str(folder), defaults=defaults) as server:
        whole(server, CHAT, top_p=0.1)
        assert script.last.sampling == Sampling((0.3,), seed=3, top_k=4, top_p=0.1)
        assert script.last.stops == Stops(100, token_ids=frozenset({2, 7}), strings=("END",))
        whole(server, COMPLETIONS, prompt=[5] * (CONTEXT - 8), stop=[])
        assert script.last.stops == Stops(8, token_ids=frozenset({2, 7}))


def test_a_model_without_a_generation_config_ends_at_its_configs_eos(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    assert generating_model(str(folder), Scripted()).end_token_ids == {2}


def test_bounds_are_inclusive(deployed, script):
    bounds = {"top_k": 5, "n": 2, "beam_width": 3, "max_tokens": 7}
    with deployed(bounds=bounds | {"prompt_tokens": 6}) as server:
        for field, bound in (bounds | {"max_completion_tokens": 7}).items():
            whole(server, COMPLETIONS, **{field: bound})
            error = refusal(post(server, COMPLETIONS, **{field: bound + 1}))
            assert error.param == field
            assert f"is {bound + 1}, but this server allows at most {bound}" in error.message
        whole(server, COMPLETIONS, prompt=[5] * 6)
        assert script.last.stops.max_tokens == 7
        assert "7 tokens" in refusal(post(server, COMPLETIONS, prompt=[5] * 7)).message


def test_an_allow_list_refuses_other_parameters_and_says_which_are_allowed(deployed):
    with deployed(allowed=["temperature", "max_tokens"], defaults={"top_k": 3}) as server:
        whole(server, CHAT, temperature=0, max_completion_tokens=3, top_k=None, user="u")
        error = refusal(post(server, CHAT, top_k=3))
    assert error.param == "top_k" and "temperature, max_tokens" in error.message


def test_start_end_and_extra_stop_tokens_come_from_the_config(deployed, script):
    with deployed(start_token_id=0, end_token_ids=[8], extra_stop_token_ids=[9]) as server:
        whole(server, COMPLETIONS, prompt="Hi")
        assert script.last.prompt == [0, *TOKENIZER.encode("Hi")]
        assert script.last.stops.token_ids == {8, 9}
        whole(server, COMPLETIONS, prompt=[5], ignore_eos=True)
        assert (script.last.prompt, script.last.stops.token_ids) == ([5], {9})


def test_settings_that_cannot_work_fail_at_start_up(tiny_model):
    with pytest.raises(ValidationError, match=r"defaults\.n is 4, above bounds\.n"):
        RequestSettings(defaults={"n": 4}, bounds={"n": 2})
    with pytest.raises(ValidationError, match="'temp' is not one of"):
        RequestSettings(allowed=["temp"])
    with pytest.raises(ValueError, match="end_token_ids holds 9000"):
        generating_model(tiny_model, Scripted(), end_token_ids=[9000])


def test_unknown_fields_can_be_ignored(tiny_model, script):
    with ApiServer(generating_model(tiny_model, script), ignore_unknown_fields=True) as server:
        whole(server, CHAT, mirostat=2, stream_options={"other": 1}, top_k=2)
    assert script.last.sampling.top_k == 2


def test_the_model_field_chooses_among_several(tiny_model):
    class Encoder:
        name, aliases = "org/encoder", ()

    first, second = Scripted(), Scripted()
    models = generating_model(tiny_model, first, "a"), generating_model(tiny_model, second, "b")
    with ApiServer(Encoder(), *models) as server:
        assert [model.id for model in server.client.models.list()] == ["org/encoder", "a", "b"]
        assert server.client.models.retrieve("org/encoder").id == "org/encoder"
        assert server.client.chat.completions.create(model="b", messages=HELLO).model == "b"
        assert (len(first.requests), len(second.requests)) == (0, 1)
        assert whole(server, CHAT)["model"] == "a"
        assert "use a, b" in refusal(post(server, CHAT, model="org/encoder")).message
        error = refusal(post(server, CHAT, model="c"), 404)
    assert error.code == "model_not_found" and "org/encoder, a, b" in error.message


def test_tokenize_gives_the_prompt_that_generation_uses_and_detokenize_inverts_it(api, script):
    whole(api, CHAT)
    tokenized = post(api, "/tokenize", messages=HELLO, return_token_strs=True).json()
    assert tokenized == {
        "count": len(script.last.prompt),
        "max_model_len": CONTEXT,
        "tokens": script.last.prompt,
        "token_strs": TOKENIZER.convert_ids_to_tokens(script.last.prompt),
    }
    text = "naïve 🙂<|im_end|>"
    tokens = post(api, "/tokenize", prompt=text).json()["tokens"]
    assert tokens == TOKENIZER.encode(text)
    assert post(api, "/detokenize", tokens=tokens).json() == {"prompt": text}
    assert refusal(post(api, "/detokenize", tokens=[-1])).param == "tokens"
    assert "either" in refusal(post(api, "/tokenize")).message
