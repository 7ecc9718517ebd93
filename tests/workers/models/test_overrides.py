import pytest
import torch
from transformers import AutoModelForCausalLM

from prefixserve import LLM, SamplingParams
from prefixserve.configs.engine import EngineSettings
from prefixserve.workers.models.checkpoint import Checkpoint
from support.checkpoints import save_tiny_model

PROMPT = list(range(3, 43))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    return save_tiny_model(tmp_path_factory.mktemp("m"), rope_parameters=rope)


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
def test_an_override_computes_what_transformers_does_with_that_config(folder, name):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    oracle = AutoModelForCausalLM.from_pretrained(
        folder, rope_parameters=rope | {"rope_theta": 500.0}, rms_norm_eps=0.1, dtype=torch.float32
    )
    with torch.no_grad():
        table = oracle(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    overrides = {name: rope, "rms_norm_eps": 0.1}
    with LLM(folder, hf_overrides=overrides, dtype="float32", kv_cache_gb=0.01) as llm:
        [output] = llm.generate([PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = [row[t].logprob for t, row in zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)]
    assert ours == pytest.approx(table[range(39), PROMPT[1:]].tolist(), abs=1e-3)


def test_overrides_change_the_caches_identity(folder):
    given = ({}, {"rope_theta": 9}, {"rope_theta": 10})
    opened = [Checkpoint.of(EngineSettings(model=folder, hf_overrides=each)) for each in given]
    assert len({each.version.id for each in opened}) == 3
    assert [each.config.rope_parameters["rope_theta"] for each in opened] == [500, 9, 10]
