"""A generation config's `suppress_tokens` and `begin_suppress_tokens`, against transformers."""

import json
import shutil

import pytest
import torch
import transformers

from prefixserve import LLM, SamplingParams
from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.models.checkpoint import ModelError
from support.backends import backend
from support.checkpoints import VOCABULARY
from support.engines import answer, make_request, run
from support.gguf_files import quick_engine
from support.gguf_samples import sample

PROMPT = [40, 41, 42, 43, 44, 45]
ALWAYS = list(range(3, VOCABULARY, 2))  # so many that no answer avoids them by luck
AT_START = list(range(4, VOCABULARY - 20, 2))


def with_generation_config(model, folder, **fields):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return str(folder)


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    fields = {"suppress_tokens": [*ALWAYS, 10**6], "begin_suppress_tokens": AT_START}
    return with_generation_config(tiny_model, tmp_path_factory.mktemp("suppressing"), **fields)


@pytest.fixture(scope="module")
def engine(model):
    return quick_engine(model, backend("cpu-float32"))


@pytest.fixture(scope="module")
def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model).eval()


def generated(oracle, count, **options):
    tokens = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=count, **options)
    return tokens[0, len(PROMPT) :].tolist()


def test_greedy_tokens_are_transformers_and_logprobs_stay_the_models_own(engine, oracle):
    ours = answer(engine, PROMPT, 12, logprobs=1)
    assert ours.token_ids == generated(oracle, 12) == answer(engine, PROMPT, 12).token_ids
    with torch.no_grad():
        logits = oracle(torch.tensor([PROMPT + ours.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)
    chosen = expected[range(12), ours.token_ids].tolist()
    assert [entry.logprob for entry in ours.logprobs] == pytest.approx(chosen, abs=1e-3)
    assert [entry.top[0][0] for entry in ours.logprobs] == expected.argmax(-1).tolist()


def test_beams_are_transformers(engine, oracle):
    ours = answer(engine, PROMPT, 6, beams=Beams(3, 1.0, False))
    assert ours.token_ids == generated(oracle, 6, num_beams=3)


def test_neither_sampling_nor_a_bias_brings_one_back(engine):
    bias = {ALWAYS[0]: 100.0, AT_START[0]: 50.0}
    requests = make_request(PROMPT, 8, 2.0, n=4), make_request(PROMPT, 3, logit_bias=bias)
    sampled, biased = run(engine, *requests)
    for delta in sampled.deltas + biased.deltas:
        assert delta.token_ids[0] not in AT_START and not set(delta.token_ids) & set(ALWAYS)
    assert biased.deltas[0].token_ids[1:] == [AT_START[0]] * 2


def test_a_draft_of_one_is_not_accepted(engine, oracle):
    unsuppressed = generated(oracle, 12, suppress_tokens=[], begin_suppress_tokens=[])
    assert set(unsuppressed) & set(ALWAYS)
    assert answer(engine, PROMPT, 12, prediction=unsuppressed).token_ids == generated(oracle, 12)


def test_a_gguf_files_are_suppressed_under_a_grammar_in_llm(tmp_path):
    content = sample()
    letters = "abcdefghijklmnopqrstuvwxy"
    tokens = content.metadata["tokenizer.ggml.tokens"]
    ids = [id for id, token in enumerate(tokens) if set(token) <= set(letters)]
    file = content.changed({"tokenizer.ggml.suppress_tokens": ids}).write(tmp_path / "model.gguf")
    params = SamplingParams(max_tokens=8, structured_outputs={"regex": "[a-z]{5}"})
    with LLM(file, kv_cache_gb=0.02, threads=1, max_step_tokens=48) as llm:
        assert llm.generate(["Hi"], params)[0].outputs[0].text == "zzzzz"


def test_a_list_that_holds_no_ids_is_named(tiny_model, tmp_path):
    with pytest.raises(ModelError, match=r"suppress_tokens \['<audio>'\]; it must list token ids"):
        quick_engine(with_generation_config(tiny_model, tmp_path, suppress_tokens=["<audio>"]))
