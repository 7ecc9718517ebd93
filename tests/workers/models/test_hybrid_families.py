"""Each family with recurrent layers, against transformers, from the layout that the hub has."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.adapters import peft_model, save_adapter
from support.checkpoints import random_model, save_model, tiny_config
from support.engines import answer, make_engine
from support.families import BACKENDS, assert_matches_transformers

MIXED = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
QWEN = MIXED | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 11,
    "rms_norm_eps": 1e-3,
}
FAMILIES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN
    | {"num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 44, "shared_expert_intermediate_size": 28},
    "granitemoehybrid": MIXED
    | {"mamba_n_groups": 2, "mamba_n_heads": 6, "mamba_d_state": 13, "mamba_proj_bias": True}
    | {"num_local_experts": 5, "shared_intermediate_size": 28, "tie_word_embeddings": True}
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
    | {"residual_multiplier": 0.6, "logits_scaling": 1.7},
    "nemotron_h": {"hybrid_override_pattern": "M-*E", "num_hidden_layers": 4}
    | {"n_groups": 2, "mamba_num_heads": 4, "ssm_state_size": 7, "mamba_head_dim": 9}
    | {"conv_kernel": 3, "layer_norm_epsilon": 1e-3, "routed_scaling_factor": 2.5}
    | {"n_routed_experts": 6, "moe_intermediate_size": 20}
    | {"moe_shared_expert_intermediate_size": 28},
}
ON_THE_HUB = {
    "qwen3_5_text": "layers.0.linear_attn.in_proj_qkv.weight",
    "qwen3_5_moe_text": "layers.0.mlp.experts.4.gate_proj.weight",
    "granitemoehybrid": "model.layers.0.block_sparse_moe.input_linear.weight",
    "nemotron_h": "backbone.layers.3.mixer.experts.5.up_proj.weight",
}
# Emulation is slow, and these two launch both recurrences.
EMULATED = ("qwen3_5_text", "nemotron_h")


def config_of(family, **fields):
    sizes = {"hidden_size": 72, "intermediate_size": 52}
    return tiny_config(family, **sizes | FAMILIES[family] | fields)


def randomised(model):
    """Slow decays too, since a state that forgets at once would hide its own loss."""
    noise = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            tensor.normal_(-1.5, 1.0, generator=noise)
        elif "conv1d" in name or not tensor.any():
            tensor.normal_(std=0.4, generator=noise)
    return model


def tiny(family, **fields):
    return randomised(random_model(config_of(family, **fields)))


@pytest.mark.parametrize(
    "family, backend",
    [(f, b) for f in FAMILIES for b in BACKENDS if b != "emulated" or f in EMULATED],
)
def test_logits_match_transformers(family, backend, tmp_path):
    model = tiny(family)
    folder = save_model(tmp_path, model)
    assert any(n.endswith(ON_THE_HUB[family]) for n in load_file(tmp_path / "model.safetensors"))
    assert_matches_transformers(folder, backend, model)


@pytest.mark.parametrize(
    "family, fields",
    [
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("granitemoehybrid", {"mamba_conv_bias": False, "mamba_n_groups": 1}),
        ("granitemoehybrid", {"layer_types": ["linear_attention"] * 2}),
        ("granitemoehybrid", {"layer_types": ["full_attention"] * 2}),
        ("nemotron_h", {"moe_latent_size": 24, "mlp_bias": True, "use_bias": True}),
    ],
    ids=["dense_rotary", "one_group", "no_attention", "no_mamba", "latent_experts"],
)
def test_variants_match_transformers_in_each_of_two_samples(family, fields, tmp_path):
    model = tiny(family, **fields)
    oracle = model.eval()
    oracle.config.use_cache = False
    assert_matches_transformers(save_model(tmp_path, model), oracle=oracle, samples=2)


@pytest.mark.parametrize("wrapper", ["qwen3_5", "qwen3_5_moe"])
def test_qwen_serves_text_from_its_wrapper_with_stacked_experts_and_skips_mtp(wrapper, tmp_path):
    text = config_of(f"{wrapper}_text").to_dict()
    text["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=vision | {"out_hidden_size": 72}
    )
    model = randomised(random_model(config, auto=transformers.AutoModelForImageTextToText))
    folder, weights = save_model(tmp_path, model), model.state_dict()
    for name in ("embed_tokens.weight", "norm.weight", "layers.1.self_attn.q_proj.weight"):
        weights[f"mtp.{name}"] = torch.randn_like(weights[f"model.language_model.{name}"])
    save_file(weights, tmp_path / "model.safetensors")
    stacked = "model.language_model.layers.0.mlp.experts.gate_up_proj" in weights
    assert stacked == (wrapper == "qwen3_5_moe")
    assert_matches_transformers(folder, oracle=model)


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate False"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act 'gelu'; supported: silu"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "key_heads 4; it must divide linear_num_v"),
        ("qwen3_5_text", {"linear_key_head_dim": 600}, "head_dim 600; supported: up to 512"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [1]}, r"mlp_only_layers \[1\]"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, r"time_step_limit \(0.0, 0.1\)"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "type 'alibi'"),
        ("nemotron_h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act 'relu'"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window 8"),
    ],
)
def test_a_field_that_is_not_computed_is_refused_by_name(family, changes, message, tmp_path):
    config_of(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        describe(Checkpoint.open(str(tmp_path), weights=False))


@pytest.mark.parametrize(
    "family, targets",
    [
        ("qwen3_5_text", ["q_proj", "up_proj", "in_proj_qkv", "in_proj_a", "out_proj"]),
        ("granitemoehybrid", ["k_proj", "shared_mlp.input_linear", "in_proj"]),
        ("nemotron_h", ["v_proj", "1.mixer.down_proj", "in_proj"]),
    ],
)
def test_an_adapter_on_recurrent_attention_and_dense_layers_matches_peft(family, targets, tmp_path):
    dense = {"granitemoehybrid": {"num_local_experts": 0}}.get(family, {})
    folder, prompt = save_model(tmp_path / "model", tiny(family, **dense)), list(range(10, 50))
    adapter = save_adapter(tmp_path / "adapter", folder, target_modules=targets)
    adapted = "".join(load_file(Path(adapter.path, "adapter_model.safetensors")))
    assert all(target in adapted for target in targets)
    engine = make_engine(folder, lora={"folder": "."})
    plain = answer(engine, prompt, 12)  # whose snapshots the adapter must not resume from
    ours = answer(engine, prompt, 12, adapter=adapter, logprobs=0)
    with torch.no_grad():
        logits = peft_model(folder, adapter)(torch.tensor([prompt + ours.token_ids])).logits
    best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert ours.token_ids == best.indices.tolist() != plain.token_ids
    assert [each.logprob for each in ours.logprobs] == pytest.approx(best.values.tolist(), abs=2e-4)
