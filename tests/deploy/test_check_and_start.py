"""`prefixserve check` passes only for what starts, and both refuse the rest by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import close_session, constants, file_download
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from prefixserve.deploy.cli import app
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from prefixserve.workers.models.encoders.recipe import read_recipe
from support.api_server import generating_model
from support.checkpoints import edited, random_model, save_model, save_tiny_model, tiny_config
from support.configs import DEEPSEEK, GEMMA4
from support.engines import answer
from support.families import assert_matches_transformers
from support.gguf_files import quick_engine
from support.quantised_checkpoints import save_quantised

REPO = "owner/tiny"
LAYER = "model.layers.1."


def check(*arguments):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def change_tensors(folder, add=(), drop=()):
    tensors = load_file(file := folder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if name not in drop}
    save_file(kept | {name: torch.ones(96) for name in add}, file)


def shard_by_layer(folder):
    """As Qwen's FP8 checkpoints are."""
    tensors = load_file(folder / "model.safetensors")
    files = {
        name: f"layers-{name.split('.')[2]}" if ".layers." in name else "outside"
        for name in tensors
    }
    files = {name: f"{file}.safetensors" for name, file in files.items()}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def weight_downloads(hub):
    return sorted(name for name in hub.downloads if name.endswith(".safetensors"))


def test_the_shards_that_the_index_names_are_downloaded_and_no_others(hub, folder, tiny_model):
    shard_by_layer(folder)
    hub.push(REPO, folder, {"consolidated.safetensors": b"the same weights again"})
    assert check(REPO)[0] == 0 and not weight_downloads(hub)
    assert answer(quick_engine(REPO), [5, 6]) == answer(quick_engine(tiny_model), [5, 6])
    assert weight_downloads(hub) == sorted(file.name for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"add": [LAYER + "mlp.ffn_sub_norm.weight"]}, "mlp.ffn_sub_norm.weight, which the arch"),
        ({"add": [LAYER + "input_layernorm.bias"]}, "input_layernorm.bias, which the arch"),
        ({"add": [LAYER + "mlp.up_proj.pre_quant_scale"]}, "pre_quant_scale, which the arch"),
        ({"drop": [LAYER + "mlp.up_proj.weight"]}, f"lacks the tensor {LAYER}mlp.up_proj.weight"),
    ],
)
def test_a_missing_or_unread_tensor_is_named_by_both(change, message, sharded, hub, folder):
    change_tensors(folder, **change)
    if sharded:
        shard_by_layer(folder)
    hub.push(REPO, folder)
    for status, output in (check(folder), check(REPO)):
        assert status == 1 and message in output
    assert not weight_downloads(hub)
    with pytest.raises(ModelError, match=message):
        quick_engine(folder)


def test_known_scales_and_tensors_outside_the_layers_may_stay_unread(folder):
    unread = ("self_attn.k_scale", "mlp.up_proj.input_scale", "self_attn.rotary_emb.inv_freq")
    drafting = ("mtp.norm.weight", "model.layers.2.enorm.weight")
    change_tensors(folder, add=[*(LAYER + name for name in unread), *drafting])
    assert check(folder)[0] == 0


@pytest.mark.parametrize("name", ["model.safetensors", "outside.safetensors", "tokenizer.json"])
def test_a_missing_file_fails_the_check(name, hub, folder):
    if name == "outside.safetensors":
        shard_by_layer(folder)
    (folder / name).unlink()
    hub.push(REPO, folder)
    for status, output in (check(folder), check(REPO)):
        assert status == 1 and name in output


def test_a_setting_that_stops_the_start_fails_the_check(folder):
    status, output = check(folder, "max_context_tokens=100000")
    assert status == 1 and "only 2048 positions" in output


def test_a_damaged_generation_config_is_not_passed_over(folder):
    (folder / "generation_config.json").write_text('{"suppress_tokens": [7],')
    status, output = check(folder)
    assert status == 1 and "generation_config.json" in output


def test_a_model_with_no_chat_template_passes_and_starts(folder):
    (folder / "chat_template.jinja").unlink()
    status, output = check(folder)
    assert status == 0 and "only completions" in output
    assert not generating_model(str(folder), None).template.source


@pytest.mark.parametrize(
    ("template", "message"),
    [("{% if %}", "not valid Jinja"), ("{{ raise_exception('no chats') }}", "no chats")],
)
def test_a_template_that_cannot_render_fails_the_check(template, message, folder):
    (folder / "chat_template.jinja").write_text(template)
    status, output = check(folder)
    assert status == 1 and message in output


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_download_that_breaks_off_is_explained(name, hub, folder, monkeypatch):
    monkeypatch.setattr(file_download.time, "sleep", lambda _: None)  # between its retries
    hub.push(REPO, folder)
    hub.broken.add(name)
    with pytest.raises(ModelError, match="hub did not give it"):
        Checkpoint.open(REPO)


def test_a_proxy_that_refuses_is_explained(hub, monkeypatch):
    """The mock hub plays the proxy too, and refuses to open a tunnel to itself."""
    address = f"127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", f"https://{address}")
    monkeypatch.setenv("https_proxy", f"http://{address}")
    monkeypatch.setenv("no_proxy", "")
    close_session()  # a session reads the proxy settings when it is made
    try:
        status, output = check(REPO)
    finally:
        close_session()
    assert status == 1 and "hub did not give it: 501" in output


def save_bert(folder, auto):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=320, num_hidden_layers=1, **sizes)
    return save_model(folder, random_model(config, auto=auto))


@pytest.mark.parametrize("head", ["MultipleChoice", "QuestionAnswering"])
def test_a_head_that_is_not_served_is_refused_by_name(head, tmp_path):
    model = save_bert(tmp_path, getattr(transformers, f"AutoModelFor{head}"))
    status, output = check(model)
    assert status == 1 and head in output
    with pytest.raises(ModelError, match=head):
        read_recipe(Checkpoint.open(model))


def test_an_encoders_tensors_are_matched_too(tmp_path):
    assert check(save_bert(tmp_path, transformers.AutoModel))[0] == 0
    change_tensors(tmp_path, drop=[name := "encoder.layer.0.output.dense.bias"])
    status, output = check(tmp_path)
    assert status == 1 and f"lacks the tensor {name}" in output


def test_gptqs_dynamic_may_exclude_modules_but_not_change_their_bits(tiny_model, tmp_path):
    leave = ("embed_tokens", "lm_head", "self_attn")
    folder = save_quantised(tiny_model, tmp_path / "plain", "GPTQ v2, 8 bits", leave=leave)[0]
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]

    def with_dynamic(dynamic):
        changed = declared | {"dynamic": dynamic}
        return edited(folder, tmp_path / "dynamic", quantization_config=changed)

    excluding = with_dynamic({"lm_head": {}, "-:.*attn.*": {}})
    ours, plain = (quick_engine(each, device="reference") for each in (excluding, folder))
    assert answer(ours, [5, 6], 4) == answer(plain, [5, 6], 4)
    status, output = check(with_dynamic({"+:.*mlp.*": {"bits": 2}}))
    assert status == 1 and "dynamic settings" in output


@pytest.mark.parametrize("most", [1e30, {"__float__": "Infinity"}])
def test_a_time_step_limit_that_clips_nothing_is_accepted(most, tmp_path):
    config = {"model_type": "nemotron_h", "time_step_limit": [0.0, most]}
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    assert check(file)[0] == check(file, "hf_overrides.vocab_size=1000")[0] == 0


def test_kimi_k2_is_deepseek_v3(tmp_path):
    original = save_tiny_model(tmp_path / "deepseek", **DEEPSEEK)
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    kimi = edited(original, tmp_path / "kimi", model_type="kimi_k2", auto_map=code)
    assert answer(quick_engine(kimi), [5, 6]) == answer(quick_engine(original), [5, 6])


def test_gemma_4_12b_serves_its_text_model(tmp_path):
    fields = GEMMA4 | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True}
    del fields["hidden_size_per_layer_input"]
    config = transformers.Gemma4UnifiedConfig(text_config=tiny_config(**fields))
    oracle = random_model(config, auto=transformers.AutoModelForImageTextToText)
    model = save_model(tmp_path, oracle)
    assert check(model)[0] == 0
    assert_matches_transformers(model, oracle=oracle)
