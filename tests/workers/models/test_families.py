import json
import random
import shutil

import pytest
import torch
import transformers

from prefixserve.configs.engine import EngineSettings
from prefixserve.workers.assembly import describe_models
from prefixserve.workers.models.checkpoint import ModelError
from prefixserve.workers.models.layout import CacheLayout
from support.checkpoints import VOCABULARY, save_tiny_model, tiny_tokenizer
from support.engines import ON_GPU, make_engine, make_request, run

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


def assert_logprobs_match(folder, oracle, device):
    """Over a chunked prompt several windows long, and the tokens decoded after it."""
    prompt = random.Random(0).choices(range(3, VOCABULARY - 9), k=120)
    engine = make_engine(folder, device=device, max_step_tokens=50, max_running_sequences=4)
    [output] = run(engine, make_request(prompt, 20, logprobs=VOCABULARY, prompt_logprobs=True))
    entries = output.prefill.logprobs + output.deltas[0].logprobs
    ours = torch.tensor([[value for _, value in sorted(entry.top)] for entry in entries])
    with torch.no_grad():
        logits = oracle.eval()(torch.tensor([prompt + output.deltas[0].token_ids])).logits
    torch.testing.assert_close(ours, logits[0, :-1].log_softmax(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", ["cuda"] if ON_GPU else ["cpu", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, device, tmp_path):
    folder = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    assert_logprobs_match(folder, transformers.AutoModelForCausalLM.from_pretrained(folder), device)


def test_the_text_model_of_a_multimodal_gemma_matches_transformers(tmp_path):
    text = transformers.AutoConfig.from_pretrained(
        save_tiny_model(tmp_path / "t", "gemma3_text", **GEMMA)
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_logprobs_match(str(tmp_path), model, "cuda" if ON_GPU else "cpu")


def test_layers_of_each_window_form_groups_of_equal_depth():
    layout = CacheLayout.of([8, 8, None, 8, 8, None, 8])
    assert (layout.depth, layout.windows) == (2, (None, 8, 8, 8))
    assert layout.places == ((1, 0), (1, 1), (0, 0), (2, 0), (2, 1), (0, 1), (3, 0))


def edited(model, folder, **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'; supported: llama, mistral, qwen2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\); supported"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "rotary type 'dynamic'; supported: default, linear, llama3",
        ),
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
    capacity = make_engine(tiny_model, kv_cache_gb=10 * block_bytes / 2**30).card.capacity
    assert (capacity.blocks, capacity.context_tokens) == (10, 160)
    with pytest.raises(ModelError, match=r"holds 160 tokens.*raise kv_cache_gb"):
        make_engine(tiny_model, kv_cache_gb=10 * block_bytes / 2**30, max_context_tokens=161)
