import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.adapters import peft_model, save_adapter
from support.checkpoints import save_tiny_model
from support.engines import answer, make_engine, make_request, run
from support.families import assert_matches_transformers
from support.quantised_checkpoints import FORMATS, save_mxfp4, save_quantised

PROMPT = list(range(10, 60))
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def logprobs(folder, **fields):
    engine = make_engine(str(folder), max_step_tokens=64, **fields)
    [output] = run(engine, make_request(PROMPT, 1, logprobs=0, prompt_logprobs=True))
    return torch.tensor([entry.logprob for entry in output.prefill.logprobs])


def assert_equals_twin(quantised, twin):
    """Exactly on the reference, and on the CPU kernels up to their rounding of activations."""
    oracle = peft_model(twin)
    if "NVFP4" not in quantised.parent.name:  # whose own library decodes to bfloat16
        assert_matches_transformers(str(quantised), "reference", oracle)
    expected = oracle(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)[range(49), PROMPT[1:]]
    assert (logprobs(quantised) - expected).abs().mean() < 0.05


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_the_logits_of_its_own_librarys_values(format, tiny_model, tmp_path):
    assert_equals_twin(*save_quantised(tiny_model, tmp_path / format, format))


@pytest.mark.parametrize("format", ["FP8 by block", "GPTQ with act-order"])
def test_experts_may_be_quantised(format, tmp_path):
    source = save_tiny_model(tmp_path / "plain", "mixtral", num_hidden_layers=1, **EXPERTS)
    assert_equals_twin(*save_quantised(source, tmp_path, format))


def test_gpt_oss_reads_its_mxfp4_experts(tmp_path):
    source = save_tiny_model(tmp_path / "plain", "gpt_oss", sliding_window=16, **EXPERTS)
    assert_equals_twin(*save_mxfp4(source, tmp_path))


def test_fp8_that_only_its_own_file_declares_gets_its_scales(tiny_model, tmp_path):
    quantised, twin = save_quantised(tiny_model, tmp_path, "FP8 by tensor")
    (quantised / "config.json").write_text((twin / "config.json").read_text())
    (quantised / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert Checkpoint.open(str(quantised)).quantisation.bits_of("layers.0.mlp.up_proj") == 8
    assert_equals_twin(quantised, twin)


def test_an_adapter_over_quantised_weights_is_pefts(tiny_model, tmp_path):
    quantised, twin = save_quantised(tiny_model, tmp_path, "GPTQ with act-order")
    adapter = save_adapter(tmp_path / "adapter", str(twin))
    engine = make_engine(str(quantised), device="reference", lora={"folder": str(tmp_path)})
    expected = peft_model(twin, adapter).generate(torch.tensor([PROMPT]), max_new_tokens=8)
    assert answer(engine, PROMPT, 8, adapter=adapter).token_ids == expected[0, -8:].tolist()


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "group_size": 24}, "group_size 24"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
    ],
)
def test_any_other_kind_is_refused_by_name(declared, named, tmp_path):
    config = {"model_type": "llama", "text_config": {"quantization_config": declared}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=named):
        make_engine(str(tmp_path))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda t, at: t.pop(f"{at}.weight_scale"), "lacks weight_scale"),
        (lambda t, at: t[f"{at}.weight_scale"].fill_(torch.nan), "not finite"),
        (lambda t, at: t.update({f"{at}.weight_scale": torch.ones(77, 1)}), "77 scales"),
        (lambda t, at: t.update({f"{at}.weight": t[f"{at}.weight"][1:]}), "its config implies"),
        (lambda t, at: t.update({f"{at}.weight": t[f"{at}.weight"].to(torch.float8_e5m2)}), "e5m2"),
    ],
)
def test_a_damaged_layer_is_named(damage, named, tiny_model, tmp_path):
    file = save_quantised(tiny_model, tmp_path, "FP8 by row")[0] / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    damage(tensors, "model.layers.1.mlp.up_proj")
    save_file(tensors, file)
    with pytest.raises(ModelError, match=f"layers.1.mlp.up_proj.*{named}"):
        make_engine(str(file.parent))
