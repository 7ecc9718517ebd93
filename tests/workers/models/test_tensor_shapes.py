"""`prefixserve check` takes the shapes of tensors, and their type, from their headers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from prefixserve.deploy.cli import app
from support.checkpoints import save_tiny_model
from support.gguf_samples import sample
from support.quantised_checkpoints import save_quantised
from support.vision_families import vision_family

REPO = "owner/tiny"


def check(model):
    result = CliRunner().invoke(app, ["check", str(model)], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def gpt2(folder):
    return save_tiny_model(folder, "gpt2", head_dim=24)


def awq(folder):
    return save_quantised(save_tiny_model(folder / "floats"), folder / "awq", "AWQ")[0]


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (save_tiny_model, "model.layers.1.mlp.up_proj.weight"),
        (save_tiny_model, "model.norm.weight"),
        (save_tiny_model, "lm_head.weight"),
        (lambda folder: save_tiny_model(folder, "qwen2"), "model.layers.0.self_attn.k_proj.bias"),
        (awq, "model.layers.0.self_attn.q_proj.qweight"),
        (gpt2, "transformer.h.1.mlp.c_fc.weight"),
        (lambda folder: vision_family("qwen2_5_vl").save(folder), "visual.merger.mlp.0.weight"),
    ],
)
def test_a_tensor_that_lacks_a_row_is_named_with_no_download(save, name, hub, tmp_path):
    folder = Path(save(tmp_path / "model"))
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {name: tensors[name][1:].clone()}, folder / "model.safetensors")
    hub.push(REPO, folder)
    for status, output in (check(folder), check(REPO)):
        assert status == 1 and f"{name} has the shape" in output
    assert "model.safetensors" not in hub.downloads


def test_so_is_one_in_a_gguf_file(tmp_path):
    tensor = np.zeros((3, 32), np.float32), GGMLQuantizationType.F32
    content = sample().changed(tensors={"blk.0.ffn_up.weight": tensor})
    status, output = check(content.write(tmp_path / "model.gguf"))
    assert status == 1 and "blk.0.ffn_up.weight has the shape (3, 32)" in output


@pytest.mark.parametrize("declared", [None, "bfloat16"])
def test_the_weights_type_is_the_files_whatever_the_config_declares(declared, hub, tmp_path):
    folder = Path(gpt2(tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": declared}))
    assert load_file(folder / "model.safetensors")["transformer.wte.weight"].dtype == torch.float32
    hub.push(REPO, folder)
    for status, output in (check(folder), check(REPO)):
        assert status == 0 and "billion in float32" in output
