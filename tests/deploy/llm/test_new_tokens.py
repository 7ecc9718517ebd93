"""Adapters that add tokens and bring a tokenizer, through `LLM` and over HTTP, against PEFT."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from prefixserve import LLM, LoRARequest, SamplingParams
from prefixserve.configs.engine import LoraSettings
from prefixserve.router.frontend.lora.registry import AdapterRegistry
from support.adapters import NEW_TOKENS, peft_with_new_tokens, save_with_new_tokens
from support.api_server import ApiServer
from support.checkpoints import VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on resized tables

CHAT = [{"role": "user", "content": "an ahoy to the rest"}]
TURN, END, WORD = range(VOCABULARY, VOCABULARY + len(NEW_TOKENS))


@pytest.fixture(scope="module")
def llm(tiny_model, no_calibration):
    with LLM(tiny_model, enable_lora=True, max_logprobs=-1, kv_cache_gb=0.02, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    adapter = save_with_new_tokens(tmp_path_factory.mktemp("adapters") / "sailor", tiny_model)
    return Path(adapter.path)


@pytest.fixture(scope="module")
def sailor(folder):
    return LoRARequest("sailor", 1, str(folder))


def test_a_chat_has_pefts_prompt_logprobs_and_text(llm, tiny_model, folder, sailor):
    model, tokenizer = peft_with_new_tokens(tiny_model, folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    params = SamplingParams(max_tokens=12, seed=1, logprobs=-1, logit_bias={WORD: 5, END: -99})
    [ours] = llm.chat(CHAT, params, lora_request=sailor)
    [answer] = ours.outputs
    tokens = list(answer.token_ids)
    assert list(ours.prompt_token_ids) == prompt and {TURN, END, WORD} <= set(prompt)
    assert WORD in tokens and answer.text == tokenizer.decode(tokens, skip_special_tokens=True)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    found = [[row[id].logprob for id in range(len(tokenizer))] for row in answer.logprobs]
    torch.testing.assert_close(torch.tensor(found), logits.log_softmax(-1), atol=3e-4, rtol=0)
    assert answer.logprobs[0][WORD].decoded_token == "ahoy"


def test_the_base_model_keeps_its_bits_and_its_vocabulary(llm, make_llm, sailor):
    params = SamplingParams(max_tokens=30, temperature=50, seed=0, logprobs=-1, ignore_eos=True)
    [expected] = make_llm(max_logprobs=-1).generate("ahoy", params)
    beside, _ = llm.generate(["ahoy", "ahoy"], params, lora_request=[None, sailor])
    assert beside.outputs[0].token_ids == expected.outputs[0].token_ids
    assert beside.outputs[0].logprobs == expected.outputs[0].logprobs
    with pytest.raises(ValueError, match=f"ids are 0 to {VOCABULARY - 1}"):
        llm.generate({"prompt_token_ids": [5, WORD]})
    with pytest.raises(ValueError, match=f"ids are 0 to {WORD}"):
        llm.generate({"prompt_token_ids": [5, WORD + 1]}, lora_request=sailor)


def test_one_loaded_over_http_ends_at_its_own_token_and_follows_schemas(llm, folder):
    front = llm._model().front
    registry = AdapterRegistry({front.name: LoraSettings(folder=str(folder.parent))})
    with ApiServer(front, registry=registry) as server:

        def post(route, **body):
            return server.http.post(route, json=body).raise_for_status().json()

        def chat(**fields):
            body = {"model": "sailor", "messages": CHAT, "max_tokens": 20, "temperature": 0}
            return post("/v1/chat/completions", **body | fields)["choices"][0]

        body = {"lora_name": "sailor", "lora_path": "sailor"}
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        assert post("/tokenize", model="sailor", prompt="ahoy")["tokens"] == [WORD]
        assert WORD not in post("/tokenize", model=front.name, prompt="ahoy")["tokens"]
        assert post("/detokenize", model="sailor", tokens=[WORD])["prompt"] == "ahoy"
        ended = chat(logit_bias={END: 100})
        assert (ended["message"]["content"], ended["finish_reason"]) == ("", "stop")
        shaped = {"name": "word", "schema": {"enum": ["ahoy"]}}
        formatted = chat(response_format={"type": "json_schema", "json_schema": shaped})
        assert json.loads(formatted["message"]["content"]) == "ahoy"
        typed = [{"role": "user", "content": "<|end|>"}]
        assert post("/tokenize", model="sailor", messages=typed)["tokens"].count(END) == 1


@pytest.mark.parametrize(
    ("removed", "damaged", "message"),
    [
        ("tokenizer.json", None, "has tokenizer_config.json but no tokenizer.json"),
        ("[tc]*", None, "adds 3 tokens .* but has no tokenizer.json"),
        ("none", "tokenizer.json", "'broken' has an unusable tokenizer"),
    ],
)
def test_one_without_a_usable_tokenizer_is_refused(
    llm, folder, tmp_path, removed, damaged, message
):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob(removed):
        file.unlink()
    if damaged:
        (tmp_path / damaged).write_text("{")
    with pytest.raises(ValueError, match=message):
        llm.generate("a", lora_request=LoRARequest("broken", 2, str(tmp_path)))


def test_one_with_more_tokens_than_there_is_room_for_stops_the_start(tiny_model, folder):
    lora = {"adapters": {"sailor": str(folder)}, "extra_vocab_size": 2}
    with pytest.raises(ValueError, match=r"room for 2; lora\.extra_vocab_size"):
        LLM(tiny_model, lora=lora)
