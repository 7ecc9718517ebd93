import json
import re
from pathlib import Path

import pytest
import transformers
from typer.testing import CliRunner

from prefixserve.deploy.cli import app
from support.checkpoints import save_tiny_model
from support.cluster import ENCODER
from support.decoder_encoders import save_embedding_gemma, save_qwen3_embedding
from support.engines import make_engine
from support.quantised_checkpoints import save_quantised

LLAMA_8B = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def check(*arguments):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def number(output, pattern):
    return float(re.search(pattern, output)[1].replace(",", ""))


def test_a_config_alone_gives_the_sizes_that_are_known_of_llama_8b(tmp_path):
    (file := tmp_path / "any-name.json").write_text(json.dumps(LLAMA_8B))
    status, output = check(file, "--memory-gb", 24)
    assert status == 0 and "14.96 GiB (8.03 billion in bfloat16)" in output and "128 KiB" in output
    fitting = (24 * 2**30 - 2 * 8_030_261_248) / 2**17
    assert number(output, r"([\d,]+) tokens of cache") == pytest.approx(fitting, abs=8)
    smaller = check(file, "quantization=q8_0", "kv_cache_dtype=int8")[1]
    assert number(smaller, r"Weights +([\d.]+)") == pytest.approx(14.96 * 8.5 / 16, abs=0.01)
    assert 64 < number(smaller, r"token +([\d.]+)") < 70
    assert "leave no room" in check(file, "--memory-gb", 8)[1]


def test_it_gives_the_tensor_parallel_sizes_and_the_memory_of_a_rank(tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    output = check(file, "tensor_parallel_size=16")[1]
    assert "sizes 1, 2, 4, 8, 16, 32;" in output and "16 KiB" in output  # one KV head of eight
    kv_gib = 32 * 2 * 1024 * 4096 * 2 / 2**30
    expected = (14.96 - kv_gib) / 16 + kv_gib / 8
    assert number(output, r"Weights +([\d.]+) MiB") == pytest.approx(1024 * expected, abs=1)
    status, output = check(file, "tensor_parallel_size=3")
    assert status == 1 and "possible sizes: 1, 2, 4, 8, 16, 32" in output


def test_it_gives_the_layers_and_the_memory_of_pipeline_stages(tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    output = check(file, "pipeline_parallel_size=2")[1]
    assert "17, 15 layers" in output and "68 KiB" in output
    layer, table = 218_112_000, 128_256 * 4096
    expected = 2 * (17 * layer + table) / 2**30
    assert number(output, r"Weights +([\d.]+) GiB") == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("family", "fields"),
    [("gemma3_text", {"num_hidden_layers": 7}), ("mixtral", {"num_local_experts": 3})],
)
def test_its_figures_are_those_of_the_loaded_model(family, fields, tmp_path):
    folder = save_tiny_model(tmp_path, family, **fields)
    output, engine = check(folder)[1], make_engine(folder, device="reference")
    weights = transformers.AutoModelForCausalLM.from_pretrained(folder).num_parameters() * 4
    assert number(output, r"Weights +([\d.]+) MiB") == pytest.approx(weights / 2**20, rel=1e-3)
    capacity = engine.worker_info.capacity
    tokens = capacity.blocks // len(capacity.windows) * capacity.block_size
    kib = engine.runner.cache.nbytes / tokens / 2**10
    assert number(output, r"token +([\d.]+) KiB") == pytest.approx(kib, rel=0.05)


def test_quantised_weights_are_sized_as_their_file_is(tiny_model, tmp_path):
    folder = save_quantised(tiny_model, tmp_path, "AWQ", leave=("embed_tokens", "lm_head"))[0]
    stored = (folder / "model.safetensors").stat().st_size / 2**10
    (folder / "model.safetensors").unlink()
    assert number(check(folder)[1], r"Weights +([\d.]+) KiB") == pytest.approx(stored, rel=0.05)


def test_an_encoder_can_be_served():
    status, output = check(ENCODER)
    assert status == 0 and "embedding" in output


@pytest.mark.parametrize(
    ("save", "limit"), [(save_qwen3_embedding, 512), (save_embedding_gemma, 200)]
)
def test_a_language_model_that_embeds_is_told_by_its_small_files(save, limit, tmp_path):
    (save(tmp_path) / "model.safetensors").unlink()
    status, output = check(tmp_path / "config.json")
    assert status == 0 and re.search("Prompts +query", output)
    assert number(output, r"Context +(\d+)") == limit
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "median"}))
    status, output = check(tmp_path)
    assert status == 1 and "median" in output


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "internlm2"}, "internlm2"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_cannot_be_served_is_named_and_the_status_is_1(change, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | change))
    status, output = check(tmp_path / "config.json")
    assert status == 1 and "cannot be served" in output and named in output


def test_a_config_that_transformers_cannot_read_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B), "utf-8-sig")
    status, output = check(tmp_path)
    assert status == 1 and "BOM" in output


def test_the_manual_lists_what_the_code_supports():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert check("--list")[1] in page, "paste the output of `prefixserve check --list`"
