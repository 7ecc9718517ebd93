"""Faults in a vision tower's or a head's tensors are found without reading any weights."""

import shutil
from tempfile import TemporaryDirectory

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from prefixserve.workers.models.encoders.recipe import EncoderConfig, read_recipe
from prefixserve.workers.models.vision.loading import with_images
from support.decoder_encoders import save_embedding_gemma, save_qwen3_reranker
from support.encoders import edit_json

REPO = "owner/tiny"


def change_tensors(path, drop=None, add=None):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if name != drop}
    if add:
        tensors[add] = torch.ones(1)
    save_file(tensors, path)


def push(hub, folder):
    """Push a folder with its subfolders, which `hub.push` does not look into."""
    files = (path for path in folder.rglob("*") if path.is_file())
    contents = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    with TemporaryDirectory() as empty:
        hub.push(REPO, empty, contents)


def assert_check_and_load_refuse(folder, hub, message):
    push(hub, folder)
    for model in (str(folder), REPO):
        with pytest.raises(ModelError, match=message):
            EncoderConfig(Checkpoint.open(model, weights=False)).check_can_load()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    with pytest.raises(ModelError, match=message):
        read_recipe(Checkpoint.open(str(folder)))


def check_vision_tensor_names(checkpoint):
    with_images(checkpoint, describe(checkpoint))


def test_every_tensor_that_transformers_saves_for_a_tower_is_needed(tiny_vision_model, tmp_path):
    folder = shutil.copytree(tiny_vision_model, tmp_path / "model")
    checkpoint = Checkpoint.open(str(folder))
    check_vision_tensor_names(checkpoint)
    path = folder / "model.safetensors"
    tensors = {name: torch.ones(1) for name in load_file(path)}
    vision = [name for name in tensors if "vision_model" in name or "connector" in name]
    assert vision
    for dropped in vision:
        save_file({name: tensors[name] for name in tensors if name != dropped}, path)
        with pytest.raises(ModelError, match=f"lacks the tensor {dropped}$"):
            check_vision_tensor_names(checkpoint)


def test_a_tensor_that_a_towers_layer_would_ignore_is_refused(tiny_vision_model, tmp_path):
    folder = shutil.copytree(tiny_vision_model, tmp_path / "model")
    name = "model.vision_model.encoder.layers.1.mlp.fc1.weight_scale"
    change_tensors(folder / "model.safetensors", add=name)
    with pytest.raises(ModelError, match=f"has the tensor {name}"):
        check_vision_tensor_names(Checkpoint.open(str(folder)))


def test_a_sound_dense_module_passes_with_no_download(hub, tmp_path_factory):
    push(hub, save_embedding_gemma(tmp_path_factory.mktemp("embedder")))
    EncoderConfig(Checkpoint.open(REPO, weights=False)).check_can_load()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda path: change_tensors(path, drop="linear.weight"), "lacks the tensor linear.weight"),
        (lambda path: change_tensors(path, add="residual.weight"), "has residual.weight"),
        (lambda path: edit_json(path.with_name("config.json"), bias=True), "linear.bias"),
        (lambda path: path.unlink(), "2_Dense/model.safetensors"),
    ],
)
def test_a_faulty_dense_module_is_refused(fault, message, hub, tmp_path_factory):
    folder = save_embedding_gemma(tmp_path_factory.mktemp("embedder"))
    fault(folder / "2_Dense" / "model.safetensors")
    assert_check_and_load_refuse(folder, hub, message)


@pytest.mark.parametrize(
    ("tied", "change", "message"),
    [
        (False, {"drop": "lm_head.weight"}, "lacks the tensor lm_head.weight"),
        (False, {"add": "lm_head.weight_scale"}, "has a quantised lm_head"),
        (True, {"add": "model.embed_tokens.weight_scale"}, "has a quantised model.embed_tokens"),
    ],
)
def test_a_rerankers_unusable_output_layer_is_refused(tied, change, message, hub, tmp_path_factory):
    folder = save_qwen3_reranker(tmp_path_factory.mktemp("reranker"), tied)
    change_tensors(folder / "model.safetensors", **change)
    assert_check_and_load_refuse(folder, hub, message)
