"""The families whose attention is not Llama's, and the multimodal checkpoints around them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.adapters import peft_model, save_adapter
from support.checkpoints import VOCABULARY, edited, random_model, save_model, tiny_config
from support.configs import DEEPSEEK, GEMMA4, SMALL_GEMMA4
from support.engines import make_engine, make_request, run
from support.families import BACKENDS, assert_matches_transformers

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 10 for i in range(9)],
    "long_factor": [2.0 + i for i in range(9)],
}
PHI3 = {"model_type": "phi3", "head_dim": 24, "rope_parameters": LONGROPE, "sliding_window": 28}
MINISTRAL3 = {
    "model_type": "ministral3",
    "max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16,
        "llama_4_scaling_beta": 0.4,
    },
}
EXPERT_GEMMA4 = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "attention_bias": True,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
GLM_LITE = DEEPSEEK | {"model_type": "glm4_moe_lite", "attention_bias": True}
FAMILIES = {
    "phi3": PHI3 | {"original_max_position_embeddings": 32},
    "ministral3": MINISTRAL3,
    "glm4": {"model_type": "glm4", "head_dim": 48},
    "gemma4, experts": EXPERT_GEMMA4,
    "gemma4, small": SMALL_GEMMA4,
    "deepseek_v3": DEEPSEEK,
    "glm4_moe_lite": GLM_LITE | {"q_lora_rank": None, "rope_interleave": False},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
QWEN3_VL = {
    "model_type": "qwen3_vl_text",
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10]},
}
WRAPPED = {  # the text model, its vision tower, and where the hub has its tensors
    "gemma4": (GEMMA4, None, "model.language_model."),
    "mistral3": (MINISTRAL3, TOWER | {"num_hidden_layers": 1}, "language_model.model."),
    "kimi_k25": (DEEPSEEK, TOWER | {"num_hidden_layers": 1}, "language_model.model."),
    "qwen3_vl": (QWEN3_VL, TOWER | {"depth": 1, "num_heads": 1}, "model.language_model."),
}


def randomised(config, **options):
    """Stored buffers too: a layer's scalar and a router's bias."""
    model, generator = random_model(config, **options), torch.Generator().manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer -= 0.4 * torch.rand(buffer.shape, generator=generator)
    return model


def saved(folder, fields):
    return save_model(folder, randomised(tiny_config(**fields)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name, backend, tmp_path):
    assert_matches_transformers(saved(tmp_path, FAMILIES[name]), backend)


def test_longrope_keeps_its_short_table_when_the_served_context_is_short(tmp_path):
    folder = saved(tmp_path, PHI3 | {"original_max_position_embeddings": 160})
    assert_matches_transformers(folder, max_context_tokens=160)


@pytest.mark.parametrize("name", WRAPPED)
def test_a_multimodal_checkpoint_serves_its_text_model(name, tmp_path):
    text, tower, prefix = WRAPPED[name]
    parts = {"text_config": tiny_config(**text).to_dict(), "vision_config": tower}
    config = transformers.AutoConfig.for_model(name, **parts, tie_word_embeddings=False)
    model = randomised(config, auto=transformers.AutoModelForImageTextToText)
    folder = save_model(tmp_path, model)
    # For Kimi, transformers writes `blocks` where the hub has `layers`.
    stored = load_file(file := tmp_path / "model.safetensors")
    tensors = {k.replace(f"{prefix}blocks", f"{prefix}layers"): v for k, v in stored.items()}
    save_file(tensors, file)
    assert f"{prefix}layers.0.input_layernorm.weight" in tensors
    assert_matches_transformers(folder, oracle=model)


@pytest.mark.parametrize("name", list(FAMILIES)[:5])
def test_a_config_alone_tells_the_weights(name, tmp_path):
    model = describe(Checkpoint.open(saved(tmp_path, FAMILIES[name])))
    stored = load_file(tmp_path / "model.safetensors")
    assert model.weight_shapes() == {
        key.removeprefix("model."): x.shape for key, x in stored.items() if key[-5:] != ".bias"
    }


@pytest.mark.parametrize(
    ("fields", "values"),
    [(DEEPSEEK, {0: 40 + 16, 1: 40 + 16}), (SMALL_GEMMA4, {0: 96, 1: 192, 2: 96})],
)
def test_only_the_latent_and_only_unshared_layers_are_cached(fields, values, tmp_path):
    tiny_config(**fields).save_pretrained(tmp_path)
    caches = describe(Checkpoint.open(str(tmp_path))).caches
    assert {layer: spec.token_values for layer, spec in caches.items()} == values


@pytest.mark.parametrize(
    ("fields", "changes", "message"),
    [
        (DEEPSEEK, {"model_type": "deepseek_v32", "index_topk": 2048}, "index_topk 2048"),
        (DEEPSEEK, {"moe_layer_freq": 2}, "moe_layer_freq 2; supported: 1"),
        (GEMMA4, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        (SMALL_GEMMA4, {"num_kv_shared_layers": 5}, "num_kv_shared_layers 5"),
        (SMALL_GEMMA4, {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input 9"),
        ({}, {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({}, {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
    ],
)
def test_a_field_that_is_not_computed_is_refused_by_name(fields, changes, message, tmp_path):
    tiny_config(**fields).save_pretrained(tmp_path / "whole")
    with pytest.raises(ModelError, match=message):
        describe(Checkpoint.open(edited(tmp_path / "whole", tmp_path / "edited", **changes)))


@pytest.mark.parametrize(
    ("fields", "modules"),
    [
        (FAMILIES["phi3"], "all-linear"),
        (DEEPSEEK, ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        (SMALL_GEMMA4, r".*layers\.\d\.(\w+\.\w+_proj|per_layer_(input_gate|projection))"),
        (EXPERT_GEMMA4, ["q_proj", "k_proj"]),
    ],
    ids=["fused", "latent", "per-layer", "keys as values"],
)
def test_adapters_match_peft(fields, modules, tmp_path):
    model = saved(tmp_path / "model", fields)
    adapter = save_adapter(tmp_path / "adapter", model, target_modules=modules)
    engine, prompt = make_engine(model, lora={"folder": str(tmp_path)}), list(range(3, 43))
    request = make_request(prompt, 1, adapter=adapter, logprobs=VOCABULARY)
    [entry] = run(engine, request)[0].deltas[0].logprobs
    with torch.no_grad():
        expected = peft_model(model, adapter)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    ours = torch.tensor([value for _, value in sorted(entry.top)])
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_an_adapter_of_the_latents_expansion_is_refused_by_name(tmp_path):
    model = saved(tmp_path / "model", DEEPSEEK)
    adapter = save_adapter(tmp_path / "adapter", model, target_modules=["kv_b_proj"])
    with pytest.raises(
        ModelError, match=r"kv_b_proj.lora_A.weight; supported are .* self_attn.q_a"
    ):
        make_engine(model, lora={"adapters": {"tuned": adapter.path}})
