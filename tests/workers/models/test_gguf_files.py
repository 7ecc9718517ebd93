"""Naming a GGUF file, fetching it, and refusing one that cannot be served."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter
from typer.testing import CliRunner

from prefixserve import LLM, SamplingParams
from prefixserve.configs.settings import Settings
from prefixserve.deploy.cli import app
from prefixserve.deploy.cli.startup import preflight
from prefixserve.deploy.placement import Hardware, place
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.gguf_files import quick_engine
from support.gguf_samples import sample
from support.hub import go_offline

UP = "blk.1.ffn_up.weight"
REPO = "someone/tiny-GGUF"
PROJECTOR = "mmproj-tiny-Q8_0.gguf"


@pytest.fixture(scope="module")
def content():
    return sample().encoded("Q8_0")


@pytest.fixture
def file(content, tmp_path):
    return Path(content.write(tmp_path / "model.gguf"))


def write_unsupported_projector(path):
    """A model beside such a file must still serve text."""
    writer = GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", "resampler")
    writer.add_tensor("v.post_ln.weight", np.ones(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def repo(hub, content, tmp_path):
    (folder := tmp_path / "repo").mkdir()
    sample().encoded("Q4_K").write(folder / "tiny-Q4_K_M.gguf")
    content.write(folder / "tiny.Q8_0.gguf", split_tensors=12)
    write_unsupported_projector(folder / PROJECTOR)
    others = ("tiny-Q4_K_S.gguf", "a-F16.gguf", "b-F16.gguf", "config.json")
    hub.push(REPO, folder, dict.fromkeys(others, b"other"))
    return folder


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False).output


def zeros(kind, *shape):
    return np.zeros(shape, np.float32 if kind == Type.F32 else np.uint8), kind


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, {UP: zeros(Type.IQ1_S, 256, 50)}, f"stores {UP} as IQ1_S; supported: F32"),
        ({}, {UP: None}, f"lacks the tensor {UP}"),
        ({}, {UP: zeros(Type.Q8_0, 255, 272)}, rf"{UP} has the shape \(255, 256\)"),
        ({}, {UP: (np.full((256, 272), 0xFF, np.uint8), Type.Q8_0)}, f"damaged: {UP} has scales"),
        ({}, {"blk.1.ffn_up.scale": zeros(Type.F32, 1)}, "tensor blk.1.ffn_up.scale, which no"),
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'; supported: llama"),
        ({"general.type": "adapter"}, {}, "general.type 'adapter'"),
        ({"llama.pooling_type": 3}, {}, "is an embedder or a reranker"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.block_count": 2**31}, {}, "block_count is 2147483648"),
        ({"llama.attention.head_count": 0}, {}, "unusable llama keys"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer 'rwkv'; supported: gpt2"),
        ({"tokenizer.ggml.pre": "bloom"}, {}, "pre-tokenizer 'bloom'; supported: gpt-2"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "has a damaged tokenizer"),
    ],
)
def test_what_cannot_be_served_is_named_with_its_file(keys, tensors, message, content, tmp_path):
    file = content.changed(keys, tensors).write(tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=f"model.gguf.*{message}"):
        quick_engine(file)
    if "scales" not in message and "shape" not in message:
        assert "cannot be served" in check(file)


@pytest.mark.parametrize(
    ("kept", "message"),
    [(0, "not a GGUF file"), (900, "header breaks off"), (-40, r"cut short: it has .* ends at")],
)
def test_a_cut_file_is_named(kept, message, file):
    os.truncate(file, kept % file.stat().st_size)
    with pytest.raises(ModelError, match=f"model.gguf .*{message}"):
        quick_engine(file)


def test_a_type_that_is_newer_than_the_gguf_library_is_named(file):
    data = bytearray(file.read_bytes())
    data[data.index(UP.encode()) + len(UP) + 4 + 2 * 8] = 200  # after its rank and its two sizes
    file.write_bytes(data)
    [line] = check(file).splitlines()
    assert f"model.gguf stores {UP} as number 200; supported: F32" in line


def test_a_damaged_header_never_fails_in_another_way(file):
    whole, noise = file.read_bytes(), np.random.default_rng(0)
    header_bytes = min(t.offset for t in Checkpoint.open(str(file)).file.tensors.values())
    places = [*noise.integers(900, size=40), *header_bytes - noise.integers(1, 1200, size=40)]
    outcomes = set()
    with file.open("r+b", buffering=0) as damaged:
        for at in places:
            os.pwrite(damaged.fileno(), bytes([whole[at] ^ 0xC1]), at)
            outcomes.add("cannot be served" in check(file))
            os.pwrite(damaged.fileno(), whole[at : at + 1], at)
    assert outcomes == {True, False}


def test_a_missing_or_renamed_split_is_named(content, tmp_path):
    first = Path(content.write(tmp_path / "model.gguf", split_tensors=12))
    renamed = (tmp_path / "model-00002-of-00002.gguf").rename(tmp_path / "other.gguf")
    with pytest.raises(ModelError, match=r"cannot read .*model-00002-of-00002.gguf"):
        Checkpoint.open(str(first))
    with pytest.raises(ModelError, match=r"other.gguf is split 2 of 2, so its name must end in"):
        Checkpoint.open(str(renamed))


def test_a_folder_of_gguf_files_says_to_name_one(file):
    with pytest.raises(ModelError, match=r"no config.json; .* one of its GGUF files: model.gguf"):
        Checkpoint.open(str(file.parent))


def test_a_copy_has_the_same_identity_and_other_weights_do_not(content, file, tmp_path):
    copy = shutil.copy(file, tmp_path / "copy.gguf")
    other = content.changed(tensors={UP: zeros(Type.Q8_0, 256, 272)}).write(tmp_path / "other.gguf")
    own, copied, changed = (Checkpoint.open(str(each)).version.id for each in (file, copy, other))
    assert own == copied != changed


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["tiny-Q4_K_M.gguf"]),
        ("tiny-Q4_K_M.gguf", ["tiny-Q4_K_M.gguf"]),
        ("q8_0", [f"tiny.Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]),
    ],
)
def test_a_repository_gives_the_named_file_and_its_projector_once(
    tag, files, repo, hub, monkeypatch
):
    online = Checkpoint.open(f"{REPO}:{tag}")
    assert hub.downloads == [*files, PROJECTOR] and online.commit == hub.heads[REPO]
    go_offline(monkeypatch)
    offline = Checkpoint.open(f"{REPO}:{tag}")
    assert (offline.version, offline.raw_config) == (online.version, online.raw_config)
    with pytest.raises(ModelError, match=r"hub did not give it: .*offline"):
        Checkpoint.open(f"{REPO}:Q4_K_S")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{REPO}:Q5_K_M", "no GGUF files for 'Q5_K_M'.*tiny-Q4_K_M.gguf, tiny-Q4_K_S"),
        (f"{REPO}:F16", "2 GGUF files for 'F16'.*these: a-F16.gguf, b-F16.gguf$"),
        ("someone/else:Q8_0", "'someone/else:Q8_0' is not a file, and the Hugging Face hub"),
        ("/no/such/model.gguf", "cannot read /no/such/model.gguf: No such file"),
    ],
)
def test_a_name_that_gives_no_one_file_is_refused_without_a_download(name, message, repo, hub):
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(name)
    assert not hub.downloads


def test_check_llm_and_the_start_up_checks_take_the_same_names(repo, hub):
    remote, local = f"{REPO}:Q4_K_M", str(repo / "tiny-Q4_K_M.gguf")
    reports = [check(name).replace(name, "") for name in (remote, local)]
    assert reports[0] == reports[1] and "can be served" in reports[0] and "in Q4_K" in reports[0]
    assert not hub.downloads

    settings, hardware = Settings(models=[{"model": remote}]), Hardware([2], 0)
    preflight.check(place(settings, hardware), hardware)
    replies, greedy = [], SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    for name in (remote, local):
        with LLM(name, kv_cache_gb=0.02, threads=1, device="cpu", max_step_tokens=32) as llm:
            [output] = llm.chat([{"role": "user", "content": "Hi"}], greedy)
        assert output.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        replies.append(output.outputs[0].token_ids)
    assert replies[0] == replies[1] and len(replies[0]) == 6
    assert hub.downloads == ["tiny-Q4_K_M.gguf", PROJECTOR]
