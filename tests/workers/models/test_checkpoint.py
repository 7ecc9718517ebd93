import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from prefixserve.workers.models.checkpoint import Checkpoint, ModelError, digest
from support.checkpoints import save_tiny_model
from support.hub import go_offline

REPO = "owner/tiny"
UNREAD = {"merges.txt": b"a b", "vocab.json": b"{}", "trainer_state.json": b"{}"}


@pytest.fixture
def copy(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "copy"))


def identity(folder):
    return Checkpoint.open(str(folder)).version.id


def test_importing_it_imports_neither_torch_nor_the_kernels():
    code = "import sys, prefixserve.workers.models.checkpoint; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "prefixserve.kernels"} & set(modules)


def test_a_copy_of_a_folder_has_its_identity(tiny_model, copy):
    (copy / "notes.txt").write_text("mine")
    (copy / "model.safetensors").touch()
    assert identity(copy) == identity(tiny_model)


def test_training_any_one_tensor_changes_a_folders_identity(copy):
    file, seen = copy / "model.safetensors", set()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for changed in [{}, *({name: tensor * 1.001} for name, tensor in tensors.items())]:
        save_file(tensors | changed, file)
        seen.add(identity(copy))
    assert len(seen) == len(tensors) + 1


def test_the_config_and_every_shard_count_in_a_folders_identity(tmp_path):
    save_tiny_model(tmp_path, shard="300KB")
    files, seen = [tmp_path / "config.json", *tmp_path.glob("*.safetensors")], {identity(tmp_path)}
    for file in files:
        file.write_bytes(file.read_bytes().rstrip()[:-1] + b', "edited": 1}')
        seen.add(identity(tmp_path))
    assert len(seen) == len(files) + 1 > 3


def test_every_byte_of_the_weights_counts_in_the_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "CHUNK_BYTES", 40)
    monkeypatch.setattr(digest, "_READ_BYTES", 16)
    path, seen = tmp_path / "weights", set()
    for place in range(100):
        path.write_bytes(bytes(place) + b"x" + bytes(99 - place))
        seen.add(digest.digest_files([path]))
    assert len(seen) == 100


def test_a_missing_shard_is_named(tmp_path):
    save_tiny_model(tmp_path, shard="300KB")
    (shard := max(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(ModelError, match=shard.name):
        identity(tmp_path)


@pytest.mark.parametrize(
    ("generation", "ids"),
    [({"eos_token_id": [7, 2, 0]}, (2, 7, 0)), ({"eos_token_id": 0}, (2, 0)), (None, (2, 9))],
)
def test_eos_ids_are_the_tokenizers_and_the_generation_configs(copy, generation, ids):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"eos_token_id": 9}))
    (copy / "generation_config.json").unlink()
    if generation:
        (copy / "generation_config.json").write_text(json.dumps(generation))
    assert Checkpoint.open(str(copy)).eos_token_ids == ids


def test_a_router_gets_all_that_it_needs_without_the_weights(hub, tiny_model):
    commit = hub.push(REPO, tiny_model)
    checkpoint = Checkpoint.open(REPO, weights=False)
    assert (checkpoint.commit, checkpoint.eos_token_ids) == (commit, (2,))
    assert checkpoint.frontend_version == Checkpoint.open(str(tiny_model)).frontend_version
    assert checkpoint.tokenizer.chat_template and checkpoint.config.hidden_size == 96
    assert "model.safetensors" not in hub.downloads
    assert Checkpoint.open(REPO, commit).weight_files[0].is_file()


@pytest.mark.parametrize("pinned", [False, True])
def test_offline_a_cache_may_lack_what_is_never_read(hub, tiny_model, monkeypatch, pinned):
    commit = hub.push(REPO, tiny_model, UNREAD)
    snapshot_download(REPO, ignore_patterns=list(UNREAD))
    go_offline(monkeypatch)
    checkpoint = Checkpoint.open(REPO, commit if pinned else None)
    assert (checkpoint.commit, checkpoint.eos_token_ids) == (commit, (2,))


@pytest.mark.parametrize(
    "missing",
    ["model.safetensors", "tokenizer.json", "chat_template.jinja", "generation_config.json"],
)
def test_offline_a_file_that_matters_is_named(hub, tiny_model, monkeypatch, missing):
    hub.push(REPO, tiny_model, UNREAD)
    snapshot_download(REPO, ignore_patterns=["merges.txt", missing])
    go_offline(monkeypatch)
    with pytest.raises(ModelError, match=missing):
        Checkpoint.open(REPO)
