"""What runs on a GPU. A test file or a benchmark case is one row here."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".gpu-kit"

# Each stage is under 9 minutes. With the look at the card, they are under 20 in all.
CARD_S = 45
STAGE_S = {"kernels": 240, "engine": 390, "benchmark": 480}

TESTS = {
    "kernels": [
        "tests/kernels/test_layers.py",
        "tests/kernels/test_experts.py",
        "tests/kernels/test_attention_variants.py",
        "tests/kernels/test_recurrent.py",
        "tests/kernels/test_sampling.py",
        "tests/kernels/test_verification.py",
        "tests/kernels/test_drafting.py",
        "tests/kernels/test_image_attention.py",
        "tests/kernels/cuda/test_attention_paths.py",
        "tests/kernels/cuda/test_libraries.py",
        "tests/kernels/cuda/test_matmul_ways.py",
        "tests/kernels/cuda/test_operations.py",
        "tests/kernels/cuda/test_quantised_matmuls.py",
        "tests/kernels/cuda/test_generation.py",
        "tests/kernels/cuda/test_invariance.py",
        "tests/kernels/cuda/test_benchmark.py",
        "tests/workers/test_selftest.py::test_the_command_checks_and_times_this_machine",
    ],
    "engine": [
        "tests/workers/test_equality.py",
        "tests/workers/test_gpu_sizing.py",
        "tests/workers/test_gpu_sleep.py",
        "tests/workers/parallel/test_on_one_gpu.py",
        "tests/workers/heads/test_draft_logits.py",
        "tests/workers/heads/test_exactness.py",
        "tests/workers/runner/test_adapters.py",
        "tests/workers/runner/test_images.py",
        "tests/workers/runner/test_steps.py",
        "tests/workers/cache/tiers/test_pages.py",
        "tests/workers/models/test_families.py",
        "tests/workers/models/test_expert_families.py",
        "tests/workers/models/test_attention_families.py",
        "tests/workers/models/test_hybrid_families.py",
        "tests/workers/models/test_newer_families.py",
        "tests/workers/models/test_vision_families.py",
        "tests/workers/models/test_generic.py",
        "tests/workers/models/test_layout.py",
        "tests/workers/runner/test_adapter_tables.py",
        "tests/workers/test_kv_cache_dtype.py",
        "tests/workers/models/test_encoder.py::test_the_cuda_back_end_agrees_with_the_reference",
    ],
}

# The benchmark's models, as fields of a transformers config.
_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
MODELS = {
    "1b": _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "experts": {  # 12 of Qwen3-30B-A3B's 48 layers
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "hybrid": {  # 16 of Qwen3.5-9B's 32 layers, whose sizes are the config's defaults
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "num_hidden_layers": 16,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 4,
    },
}
# The formats in which a model's last matmul is timed too, by their names in support/quantised.py.
QUANTISED = {"8b": ("q4_k", "q8_0", "gptq", "fp8", "mxfp4")}
# The parts of tests/bench/gpu/features.py. A peer may compile for minutes, so attention is last.
FEATURES = ("steps", "copies", "heads", "attention")

if __name__ == "__main__":
    print(*(path for paths in TESTS.values() for path in paths))
