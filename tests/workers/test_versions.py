"""KV and answers carry the version of the bytes that were loaded, and of nothing else."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixserve.kernels.reference.backend import ReferenceKernels
from prefixserve.workers.building import assembly
from prefixserve.workers.models import identity
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.checkpoints import save_tiny_model
from support.engines import answer, make_request
from support.fake_runner import FixedCosts
from support.tiered import Worker, tiered_engine

pytestmark = pytest.mark.anyio

PROMPT = range(10, 80)
TABLE = "model.embed_tokens.weight"
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 256}
LONGROPE |= {"factor": 8.0, "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture
def cached_tokens(tmp_path):
    """Runs the prompt on a new worker with a lasting disk tier, and says how much was found."""

    async def run(model, **settings):
        engine = tiered_engine(str(model), kv_disk={"path": str(tmp_path / "kv")}, **settings)
        async with Worker(engine) as worker:
            output = await worker.run(make_request(PROMPT, 2))
            await worker.settle()
        return output.prefill.cached_tokens

    return run


def write_retrained(source, target):
    tensors = {name: tensor.clone() for name, tensor in load_file(source).items()}
    tensors[TABLE][PROMPT[20]] += 1
    save_file(tensors, target)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


async def test_the_disk_misses_after_one_row_of_a_large_file_is_edited(folder, cached_tokens):
    file = folder / "model.safetensors"
    save_file(load_file(file) | {"unused": torch.zeros(17 << 20)}, folder / "large")
    (folder / "large").replace(file)
    assert [await cached_tokens(folder) for _ in range(2)] == [0, 64]
    write_retrained(file, folder / "new")
    (folder / "new").replace(file)
    assert await cached_tokens(folder) == 0


async def test_the_disk_misses_after_a_hub_models_cached_config_is_edited(
    hub, tiny_model, cached_tokens
):
    hub.push("owner/tiny", tiny_model)
    assert [await cached_tokens("owner/tiny") for _ in range(2)] == [0, 64]
    config = Checkpoint.open("owner/tiny").folder / "config.json"
    edit_json(config, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    assert await cached_tokens("owner/tiny") == 0


async def test_kv_keeps_the_old_version_when_a_checkpoint_arrives_during_warm_up(
    folder, tiny_model, cached_tokens, monkeypatch
):
    write_retrained(folder / "model.safetensors", folder / "new")

    def warm_up(*_):
        (folder / "new").replace(folder / "model.safetensors")
        return FixedCosts(0.01, 0.1)

    with monkeypatch.context() as patch:
        patch.setattr(assembly, "_step_costs", warm_up)
        await cached_tokens(folder)
    assert (await cached_tokens(folder), await cached_tokens(tiny_model)) == (0, 64)


async def test_the_disk_misses_only_if_the_context_selects_longropes_other_table(
    tmp_path, cached_tokens
):
    model = save_tiny_model(tmp_path / "long", rope_parameters=LONGROPE)
    found = [await cached_tokens(model, max_context_tokens=n) for n in (128, 256, 257, 512)]
    assert found == [0, 64, 0, 64]


@pytest.mark.parametrize("part", ["CODE", "LIBRARIES"])
async def test_the_disk_misses_after_an_upgrade(tiny_model, cached_tokens, monkeypatch, part):
    await cached_tokens(tiny_model)
    monkeypatch.setattr(identity, part, "upgraded")
    assert await cached_tokens(tiny_model) == 0


def test_the_codes_digest_covers_models_the_runner_and_kernels(tmp_path):
    names = "workers/models/layers/norm.py", "workers/runner/inputs.py", "kernels/cpu/csrc/simd.h"
    seen = {identity.digest_source(tmp_path)}
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        for text in ("before", "mended"):
            (tmp_path / name).write_text(text)
            seen.add(identity.digest_source(tmp_path))
    assert len(seen) == 1 + 2 * len(names)
    assert identity.digest_source(Path(assembly.__file__).parents[2]) == identity.CODE


def overwrite_keeping_times(folder, other):
    file = folder / "model.safetensors"
    before = file.stat()
    file.write_bytes((other / file.name).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_folders(folder, other):
    spare = folder.rename(folder.with_name("spare"))
    other.rename(folder)
    spare.rename(other)


def swap_weights(folder, other):
    swap_folders(folder / "model.safetensors", other / "model.safetensors")


def edit_template(folder, _):
    (folder / "chat_template.jinja").write_text("{{ messages }}")


@pytest.mark.parametrize(
    ("change", "again"),
    [
        (overwrite_keeping_times, False),
        (edit_template, False),
        (swap_weights, False),
        (swap_weights, True),
        (swap_folders, False),
        (swap_folders, True),
    ],
)
def test_a_change_during_loading_fails_the_start_even_if_undone(folder, change, again):
    other = Path(shutil.copytree(folder, folder.with_name("other")))
    write_retrained(folder / "model.safetensors", other / "model.safetensors")
    load = assembly.load_decoder

    def load_changed(*arguments):
        change(folder, other)
        decoder = load(*arguments)
        if again:
            change(folder, other)
        return decoder

    with (
        mock.patch.object(assembly, "load_decoder", load_changed),
        pytest.raises(ModelError, match=r"changed while model .* was being loaded"),
    ):
        tiered_engine(str(folder))


def test_other_files_may_come_and_go_while_a_model_loads(folder):
    checkpoint = Checkpoint.open(str(folder))
    version = checkpoint.version
    for place in (folder, folder.parent):
        (place / "training.log").write_text("step 1")
    checkpoint.check_unchanged()
    assert Checkpoint.open(str(folder)).version == version


@pytest.mark.parametrize("reference", [False, True])
def test_an_edit_after_loading_changes_no_answer(folder, reference):
    kernels = ReferenceKernels() if reference else None
    engine = tiered_engine(str(folder), kernels)
    before = answer(engine, PROMPT, 4, logprobs=0, salt="a")
    with (folder / "model.safetensors").open("r+b") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        size = file.seek(0, os.SEEK_END) - start
        file.seek(start)
        file.write(bytes(size))
    assert answer(engine, PROMPT, 4, logprobs=0, salt="b") == before


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json"]
)
def test_a_router_sees_an_edit_to_any_file_that_it_reads(folder, name):
    before = Checkpoint.open(str(folder), weights=False).frontend_version
    edit_json(folder / name, edited=True)
    assert Checkpoint.open(str(folder), weights=False).frontend_version != before


def test_the_same_files_keep_their_version_in_every_release(tmp_path):
    """Outputs of `run-batch` store it. The id was recorded with 0.3.0."""
    for name in ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).write_text(json.dumps({"name": name}))
    assert Checkpoint.open(str(tmp_path)).version.id == "1361bd93f1e8aa8c0b67a2e8be96670c"
