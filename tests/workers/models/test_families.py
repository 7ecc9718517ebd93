import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prefixserve.configs.engine import EngineSettings
from prefixserve.workers.building.assembly import describe_models
from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.checkpoints import edited, save_model, save_tiny_model, tiny_config, tiny_tokenizer
from support.engines import make_engine
from support.families import BACKENDS, assert_matches_transformers

SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA = {
    "num_hidden_layers": 7,
    "sliding_window": 20,
    "query_pre_attn_scalar": 48,
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
MODELS = {
    "llama, sharded": ("llama", {"shard": "200KB", "attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128, "rope_parameters": YARN}),
    "gemma3": ("gemma3_text", GEMMA),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, backend, tmp_path):
    folder = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    assert_matches_transformers(folder, backend)


def test_the_text_model_of_a_multimodal_gemma_matches_transformers(tmp_path):
    text = tiny_config("gemma3_text", **GEMMA)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    assert_matches_transformers(save_model(tmp_path, model), oracle=model)


@pytest.mark.parametrize("stored", ["two tables", "one table twice", "only lm_head"])
def test_a_config_that_says_tied_gets_the_tables_that_transformers_uses(
    tiny_model, tmp_path, stored
):
    folder = edited(tiny_model, tmp_path, tie_word_embeddings=True)
    tensors = load_file(f"{tiny_model}/model.safetensors")
    if stored == "one table twice":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if stored == "only lm_head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    embeddings = assert_matches_transformers(folder).runner.decoder.embeddings
    assert (embeddings.output is embeddings.input) == (stored != "two tables")


@pytest.mark.parametrize("original", [{}, {"original_max_position_embeddings": 40}])
def test_yarn_extends_the_context_past_max_position_embeddings(tmp_path, original):
    rope = {"rope_type": "yarn", "factor": 4.0} | original
    folder = save_tiny_model(tmp_path, "qwen2", max_position_embeddings=40, rope_parameters=rope)
    assert assert_matches_transformers(folder).worker_info.capacity.context_tokens == 160
    with pytest.raises(ModelError, match="only 160 positions"):
        make_engine(folder, max_context_tokens=161)


@pytest.mark.parametrize("name", MODELS)
def test_a_config_alone_tells_the_weights_and_the_kv_of_a_token(name, tmp_path):
    fields = {field: value for field, value in MODELS[name][1].items() if field != "shard"}
    config = tiny_config(MODELS[name][0], **fields)
    config.save_pretrained(tmp_path)
    model = describe(Checkpoint.open(str(tmp_path)))
    with torch.device("meta"):
        oracle = transformers.AutoModelForCausalLM.from_config(config)
    assert model.weight_shapes() == {
        key.removeprefix("model."): tuple(weight.shape)
        for key, weight in oracle.named_parameters()
        if not key.endswith(".bias")
    }
    assert [spec.token_values for spec in model.caches.values()] == [
        layer.self_attn.k_proj.out_features + layer.self_attn.v_proj.out_features
        for layer in oracle.model.layers
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba', which cannot run through transformers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        (
            {"quantization_config": {"quant_method": "hqq"}},
            "quantised with quant_method .hqq.; supported",
        ),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "rotary type 'dynamic'; supported: default, linear, llama3",
        ),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0; supported: None"),
        ({"hidden_act": "relu"}, "activation 'relu'; supported: silu, gelu"),
        ({"intermediate_size": 64}, r"gate_proj.weight has the shape \(160, 96\)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
    ],
)
def test_an_unsupported_or_broken_model_fails_at_start_up(tiny_model, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        make_engine(edited(tiny_model, tmp_path, **changes))


def test_a_draft_model_with_another_tokenizer_fails_at_start_up(tiny_model, tmp_path):
    draft, tokenizer = edited(tiny_model, tmp_path), tiny_tokenizer()
    tokenizer.add_tokens(["unheard"])
    tokenizer.save_pretrained(draft)
    settings = EngineSettings(
        model=tiny_model, speculation={"drafter": "model", "draft_model": draft}
    )
    with pytest.raises(ModelError, match="another tokenizer"):
        describe_models(settings)


def test_the_cache_is_sized_from_memory_and_limits_the_context(tiny_model):
    block_bytes = 2 * 2 * 16 * 2 * 64 * 4  # layers, K and V, tokens, heads, head size, float32
    capacity = make_engine(tiny_model, kv_cache_gb=10 * block_bytes / 2**30).worker_info.capacity
    assert (capacity.blocks, capacity.context_tokens) == (10, 160)
    with pytest.raises(ModelError, match=r"holds 160 tokens.*raise kv_cache_gb"):
        make_engine(tiny_model, kv_cache_gb=10 * block_bytes / 2**30, max_context_tokens=161)
