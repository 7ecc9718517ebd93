import json
import re

import jsonschema
import pytest
import torch
import transformers

from prefixserve import BeamSearchParams, LoRARequest, SamplingParams, StructuredOutputsParams
from support.adapters import peft_model, save_adapter
from support.images import image_part, noise
from support.local import local_server

PROMPT = "the cat sat on the mat, and then the dog sat on the cat, and that is all there is"
CHAT = [{"role": "user", "content": PROMPT}]
GREEDY = SamplingParams(temperature=0, max_tokens=12)
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(tiny_model):
    with local_server(tiny_model) as server:
        yield server


def first(outputs):
    return outputs[0].outputs[0]


def continuation(model, ids, **options):
    tokens = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, **options)
    return tokens[:, len(ids) :].tolist()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": 3, "n": 3, "top_p": 0.9, "repetition_penalty": 1.2, "max_tokens": 30},
        {"seed": 4, "stop": ["e"], "max_tokens": 200, "logit_bias": {5: 2.0}},
    ],
)
def test_generate_equals_the_servers_completion(llm, server, fields):
    [ours] = llm.generate(PROMPT, SamplingParams(logprobs=2, **fields))
    body = {"prompt": PROMPT, "logprobs": 2, "return_token_ids": True} | fields
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    assert (ours.prompt, ours.prompt_token_ids) == (PROMPT, choices[0]["prompt_token_ids"])
    for output, choice in zip(ours.outputs, choices, strict=True):
        assert [getattr(output, name) for name in ("index", "text", "token_ids")] == [
            choice[name] for name in ("index", "text", "token_ids")
        ]
        rows = zip(output.token_ids, output.logprobs, strict=True)
        assert [row[id].logprob for id, row in rows] == choice["logprobs"]["token_logprobs"]
        assert output.cumulative_logprob == sum(choice["logprobs"]["token_logprobs"])
        assert output.finish_reason == choice["finish_reason"]


def test_chat_equals_the_servers_for_one_conversation_or_several(llm, server):
    tools = [{"type": "function", "function": {"name": "look"}}]
    body = {"messages": CHAT, "seed": 1, "max_tokens": 20, "tools": tools, "return_token_ids": True}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    params = SamplingParams(seed=1, max_tokens=20)
    outputs = llm.chat(CHAT, params, tools=tools) + llm.chat([CHAT, CHAT], params, tools=tools)
    assert [each.prompt_token_ids for each in outputs] == [reply["prompt_token_ids"]] * 3
    assert [each.outputs[0].token_ids for each in outputs] == [reply["choices"][0]["token_ids"]] * 3
    assert outputs[0].prompt.endswith("<|im_start|>assistant\n")


def test_every_form_of_a_prompt_gives_transformers_tokens(llm, tiny_model):
    ids = llm.get_tokenizer().encode(PROMPT)
    outputs = llm.generate([PROMPT, {"prompt": PROMPT}, {"prompt_token_ids": ids}, ids], GREEDY)
    outputs += llm.generate(prompt_token_ids=[ids], sampling_params=GREEDY)
    outputs += llm.generate(ids, GREEDY)
    expected = continuation(peft_model(tiny_model), ids)
    assert [each.outputs[0].token_ids for each in outputs] == expected * 6
    assert len({each.request_id for each in outputs}) == 6
    assert llm.generate([]) == []


def test_many_prompts_come_back_in_order_each_under_its_own_params(make_llm):
    llm = make_llm(max_num_seqs=4, max_waiting_requests=2)
    params = [SamplingParams(max_tokens=1 + at % 7, ignore_eos=True) for at in range(50)]
    outputs = llm.generate([[3 + at] for at in range(50)], params)
    assert [each.prompt_token_ids for each in outputs] == [[3 + at] for at in range(50)]
    assert [len(each.outputs[0].token_ids) for each in outputs] == [p.max_tokens for p in params]


def test_a_repeated_prefix_is_counted_as_cached_within_its_salt(llm):
    prompts = [{"prompt_token_ids": [*range(3, 53)], "cache_salt": salt} for salt in "aab"]
    assert [llm.generate(each)[0].num_cached_tokens for each in prompts] == [0, 48, 0]


def test_prompt_logprobs_are_those_of_a_forward_pass(llm, tiny_model):
    [output] = llm.generate(PROMPT, SamplingParams(prompt_logprobs=2, max_tokens=1))
    ids = output.prompt_token_ids
    expected = peft_model(tiny_model)(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert output.prompt_logprobs[0] is None and output.outputs[0].logprobs is None
    for token, row, oracle in zip(ids[1:], output.prompt_logprobs[1:], expected[:-1], strict=True):
        best = oracle.topk(2).indices.tolist()
        assert set(row) == {token, *best} and [row[id].rank for id in best] == [1, 2]
        assert row[token].logprob == pytest.approx(oracle[token].item(), abs=1e-3)


def test_the_stop_that_ended_an_answer_is_named_and_can_be_kept(llm):
    letters = {"logit_bias": dict.fromkeys(llm.get_tokenizer().encode("Q-Z-X-Y"), 30.0)}
    fields = letters | {"seed": 1, "max_tokens": 40}
    whole = first(llm.generate(PROMPT, SamplingParams(**fields)))
    stop, token = whole.text[20:23], whole.token_ids[0]
    cut = first(llm.generate(PROMPT, SamplingParams(stop=["never", stop], **fields)))
    assert (cut.text, cut.stop_reason) == (whole.text.partition(stop)[0], stop)
    kept = SamplingParams(stop=stop, include_stop_str_in_output=True, **fields)
    assert first(llm.generate(PROMPT, kept)).text == cut.text + stop
    by_id = first(llm.generate(PROMPT, SamplingParams(stop_token_ids=[token], **fields)))
    assert (by_id.text, by_id.stop_reason, whole.stop_reason) == ("", token, None)


def test_special_tokens_show_only_when_asked_for(llm):
    fields = {"logit_bias": {1: 100.0}, "max_tokens": 2}
    params = [SamplingParams(skip_special_tokens=skip, **fields) for skip in (True, False)]
    texts = [each.outputs[0].text for each in llm.generate([PROMPT] * 2, params)]
    assert texts == ["", "<|im_start|>" * 2]


@pytest.mark.parametrize(
    ("form", "check"),
    [
        ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
        ({"json": json.dumps(SCHEMA)}, lambda text: list(json.loads(text)) == ["ok"]),
        ({"regex": r"[0-9]{3}-[a-c]"}, lambda text: re.fullmatch(r"[0-9]{3}-[a-c]", text)),
        ({"choice": ["yes", "no"]}, lambda text: text in ("yes", "no")),
        ({"grammar": 'root ::= "a" ("b" | "c")'}, lambda text: text in ("ab", "ac")),
    ],
)
def test_structured_outputs_are_enforced(llm, form, check):
    wanted = StructuredOutputsParams(**form)
    params = SamplingParams(seed=0, n=3, max_tokens=200, structured_outputs=wanted)
    for [output] in llm.generate(PROMPT, params), llm.chat(CHAT, params):
        assert all(check(each.text) for each in output.outputs)


def test_beams_are_transformers(llm, tiny_model):
    ids = llm.get_tokenizer().encode(PROMPT)
    [output] = llm.beam_search([{"prompt": PROMPT}], BeamSearchParams(beam_width=3, max_tokens=12))
    expected = continuation(peft_model(tiny_model), ids, num_beams=3, num_return_sequences=3)
    assert [beam.tokens for beam in output.sequences] == [ids + tokens for tokens in expected]
    assert all(beam.text.startswith(PROMPT) for beam in output.sequences)


def test_each_prompt_runs_under_its_own_adapter_as_in_peft(llm, tiny_model, tmp_path):
    adapters = [save_adapter(tmp_path / str(seed), tiny_model, seed) for seed in range(2)]
    wanted = [*(LoRARequest(each.name, 1, each.path) for each in adapters), None]
    outputs = llm.generate([PROMPT] * 3, GREEDY, lora_request=wanted)
    for output, adapter in zip(outputs, [*adapters, None], strict=True):
        [expected] = continuation(peft_model(tiny_model, adapter), output.prompt_token_ids)
        assert output.outputs[0].token_ids == expected


def test_an_image_may_be_a_url_or_a_pil_image(make_llm, tiny_vision_model):
    parts = [image_part(noise()), {"type": "image_pil", "image_pil": noise()}, image_part(noise(1))]
    chats = [[{"role": "user", "content": [part]}] for part in parts]
    outputs = make_llm(tiny_vision_model).chat(chats, SamplingParams(temperature=0, logprobs=0))
    by_url, by_pil, other = (each.outputs[0].cumulative_logprob for each in outputs)
    assert by_url == by_pil != other


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", [3] * 3000]), "Item 1: .*3000 tokens"),
        (lambda llm: llm.generate("a", SamplingParams(top_p=2)), "top_p is 2"),
        (lambda llm: llm.generate("a", SamplingParams(logprobs=21)), "logprobs is 21"),
        (lambda llm: llm.generate(["a"], [GREEDY] * 2), "2 items, but there are 1 prompts"),
        (lambda llm: llm.generate({"text": "a"}), "the key 'text'"),
        (lambda llm: llm.generate([1.5]), "give a text or token ids"),
        (lambda llm: llm.chat([{"role": "cat"}]), r"messages\[0\].role"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("x", 1, "/x")), "has no adapter_"),
        (lambda llm: llm.embed("a"), "need an encoder"),
        (lambda llm: SamplingParams(temprature=1), "temprature"),
        (lambda llm: StructuredOutputsParams(regex="a", choice=["a"]), "exactly one"),
    ],
)
def test_bad_input_is_named_and_harms_no_later_call(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)
    assert len(first(llm.generate(PROMPT, GREEDY)).token_ids) == 12


def test_what_is_not_given_comes_from_the_models_generation_config(make_llm, tiny_model, tmp_path):
    model = peft_model(tiny_model)
    model.generation_config = transformers.GenerationConfig(do_sample=False, eos_token_id=2)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path)
    [output] = make_llm(tmp_path).generate(PROMPT, SamplingParams(max_tokens=12))
    assert [output.outputs[0].token_ids] == continuation(model, output.prompt_token_ids)
