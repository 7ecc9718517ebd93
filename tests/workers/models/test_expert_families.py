"""Each family with experts, against transformers, from the layout that the hub has."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.adapters import peft_model, save_adapter
from support.checkpoints import edited, random_model, save_model, tiny_config
from support.engines import answer, make_engine
from support.families import BACKENDS, assert_matches_transformers

SIZES = {"hidden_size": 72, "intermediate_size": 52}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
    "tie_word_embeddings": True,
}
QWEN = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
FIVE = {"num_local_experts": 5, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "qwen3_moe": QWEN | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "mixtral": FIVE | {"sliding_window": 19},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | FIVE,
    "glm4_moe": {
        "n_routed_experts": 9,
        "num_experts_per_tok": 4,
        "n_group": 3,
        "topk_group": 2,
        "n_shared_experts": 2,
        "moe_intermediate_size": 20,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 1,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "minimax_m2": FIVE | {"rotary_dim": 24},
    "gpt_oss": FIVE
    | {
        "intermediate_size": 72,  # so `down_proj` is square, as in the real ones
        "sliding_window": 19,
        "swiglu_limit": 1.1,
        "rope_parameters": YARN | {"rope_theta": 150_000.0, "truncate": False},
    },
}
ON_THE_HUB = {  # a tensor of the second layer, and its shape
    "qwen3_moe": ("mlp.experts.6.gate_proj.weight", (44, 72)),
    "mixtral": ("block_sparse_moe.experts.4.w2.weight", (72, 52)),
    "granite": ("mlp.up_proj.weight", (52, 72)),
    "granitemoe": ("block_sparse_moe.input_linear.weight", (5, 104, 72)),
    "glm4_moe": ("mlp.experts.8.up_proj.weight", (20, 72)),
    "minimax_m2": ("block_sparse_moe.experts.4.w3.weight", (52, 72)),
    "gpt_oss": ("mlp.experts.gate_up_proj", (5, 72, 144)),
}
# Emulation is slow, and these two launch every kernel that the others do.
EMULATED = ("glm4_moe", "gpt_oss")


def randomised(model):
    """`random_model` leaves stacked biases, buffers and some routers at zero."""
    noise = torch.Generator().manual_seed(1)
    for tensor in model.state_dict().values():
        if not tensor.any():
            tensor.normal_(std=0.2, generator=noise)
    return model


def tiny(family, **fields):
    return randomised(random_model(tiny_config(family, **SIZES | FAMILIES[family] | fields)))


def weights_file(folder):
    return Path(folder, "model.safetensors")


@pytest.mark.parametrize(
    "family, backend",
    [(f, b) for f in FAMILIES for b in BACKENDS if b != "emulated" or f in EMULATED],
)
def test_logits_match_transformers(family, backend, tmp_path):
    folder, (name, shape) = save_model(tmp_path, tiny(family)), ON_THE_HUB[family]
    assert load_file(weights_file(folder))[f"model.layers.1.{name}"].shape == shape
    assert_matches_transformers(folder, backend)


def test_stacked_experts_load_where_the_hub_has_a_tensor_each(tmp_path):
    model = tiny("qwen3_moe", norm_topk_prob=True)
    folder = save_model(tmp_path, model, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(weights_file(folder))
    assert_matches_transformers(folder, oracle=model)


def test_qwen3_vl_moe_serves_text_from_its_transposed_stacks(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10]}
    text = tiny_config("qwen3_vl_moe_text", **SIZES | QWEN, rope_parameters=rope)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 72, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text.to_dict(), vision_config=vision)
    model = randomised(random_model(config, auto=transformers.AutoModelForImageTextToText))
    folder = save_model(tmp_path, model)
    weights = {k: (v.mT if ".experts." in k else v) for k, v in model.state_dict().items()}
    save_file({k: v.contiguous() for k, v in weights.items()}, weights_file(folder))
    assert weights["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (7, 72, 88)
    assert_matches_transformers(folder, oracle=model)


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok 6; supported: 1 to 5"),
        ("mixtral", {"num_local_experts": 2000}, "experts 2000; supported: 1 to 1024"),
        ("glm4_moe", {"n_group": 2}, "n_group 2; supported: 1, 3"),
        ("glm4_moe", {"topk_group": 1}, "topk_group 1; supported: 2 to 3"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("minimax_m2", {"shared_intermediate_size": 8}, "shared_intermediate_size 8"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type 'per_head'"),
    ],
)
def test_a_field_that_is_not_computed_is_refused_by_name(family, changes, message, tmp_path):
    tiny_config(family, **FAMILIES[family] | changes).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        describe(Checkpoint.open(str(tmp_path), weights=False))


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("mixtral", {"intermediate_size": 50}, r"experts\.0\.w1\.weight has the shape \(52, 72\)"),
        ("granitemoe", {"intermediate_size": 50}, r"input_linear\.weight has .* \(5, 100, 72\)"),
    ],
)
def test_experts_that_differ_from_their_config_are_named(family, changes, message, tmp_path):
    folder = edited(save_model(tmp_path / "saved", tiny(family)), tmp_path / "edited", **changes)
    with pytest.raises(ModelError, match=message):
        make_engine(folder)


def test_an_adapter_on_attention_dense_layers_and_shared_experts_matches_peft(tmp_path):
    folder, prompt = save_model(tmp_path / "model", tiny("glm4_moe")), list(range(10, 50))
    # To PEFT, a bare `down_proj` means the routed experts' too.
    mlps = [f"{at}.{name}_proj" for at in ("0.mlp", "shared_experts") for name in ("up", "down")]
    adapter = save_adapter(tmp_path / "adapter", folder, target_modules=["k_proj", "o_proj", *mlps])
    adapted = "".join(load_file(Path(adapter.path, "adapter_model.safetensors")))
    assert all(part in adapted for part in ("k_proj", "0.mlp.up_proj", "shared_experts.down_proj"))
    engine = make_engine(folder, lora={"folder": "."})
    ours = answer(engine, prompt, 12, adapter=adapter, logprobs=0)
    with torch.no_grad():
        logits = peft_model(folder, adapter)(torch.tensor([prompt + ours.token_ids])).logits
    best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert ours.token_ids == best.indices.tolist() != answer(engine, prompt, 12).token_ids
    assert [each.logprob for each in ours.logprobs] == pytest.approx(best.values.tolist(), abs=2e-4)


@pytest.mark.parametrize("target", ["experts.down_proj", "gate.weight"])
def test_an_adapter_on_experts_or_routers_is_refused_by_name(target, tmp_path):
    folder = save_model(tmp_path / "model", tiny("mixtral"))
    adapter = save_adapter(tmp_path / "a", folder, target_modules=[], target_parameters=[target])
    with pytest.raises(ModelError, match=f"target_parameters .*{target}"):
        make_engine(folder, lora={"adapters": {"a": adapter.path}})


@pytest.mark.parametrize("module", ["block_sparse_moe.gate", "block_sparse_moe.experts.0.w1"])
def test_so_is_one_from_when_they_were_modules(module, tmp_path):
    folder = save_model(tmp_path / "model", tiny("mixtral"))
    adapter = save_adapter(tmp_path / "a", folder, target_modules=["q_proj"])
    file = Path(adapter.path, "adapter_model.safetensors")
    save_file({k.replace("self_attn.q_proj", module): v for k, v in load_file(file).items()}, file)
    with pytest.raises(ModelError, match=f"holds .*{module}.*; supported are"):
        make_engine(folder, lora={"adapters": {"a": adapter.path}})
