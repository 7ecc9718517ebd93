import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

from prefixserve.configs.engine import LoraSettings
from prefixserve.workers.common.adapter_files import AdapterError, AdapterFiles
from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint
from prefixserve.workers.models.lora import lora_targets
from support.adapters import save_adapter

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def targets(tiny_model):
    return lora_targets(describe(Checkpoint.open(tiny_model)), LoraSettings())


@pytest.fixture(scope="module")
def files(tiny_model, tmp_path_factory):
    adapter = save_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, r=4, lora_alpha=10)
    return AdapterFiles.read(Path(adapter.path))


def with_options(files, **options):
    return replace(files, config=json.dumps(json.loads(files.config) | options).encode())


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("use_dora", True),
        ("bias", "lora_only"),
        ("lora_bias", True),
        ("modules_to_save", "lm_head"),
        ("fan_in_fan_out", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("layer_replication", [[0, 2]]),
        ("trainable_token_indices", [10**6]),
        ("alora_invocation_tokens", [5]),
        ("target_parameters", ["experts.weight"]),
        ("use_qalora", True),
        ("invented_next_year", {"on": 1}),
        ("r", 0),
        ("lora_alpha", "many"),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"q_proj": -1}),
    ],
)
def test_an_unsupported_option_is_refused_by_name(files, targets, option, value):
    with pytest.raises(AdapterError, match=rf"sets {option}\b"):
        with_options(files, **{option: value}).modules(targets)


@pytest.mark.parametrize(
    "config",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda _: b'{"peft_type": "LORA", "r": 4, "lora_alpha": 10.0, "rank_pattern": null}',
        lambda _: b'{"peft_type": "LORA", "r": 4, "lora_alpha": 10, "invented_next_year": false}',
    ],
    ids=["Windows", "UTF-16", "an old PEFT", "a new PEFT"],
)
def test_a_config_saved_another_way_means_the_same(files, targets, config):
    modules = replace(files, config=config(files.config.decode())).modules(targets)
    assert [module.scaling for module in modules] == [2.5] * 14


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 96)}, "lacks lm_head.lora_B"),
        ({"base_model.model.model.norm.weight": torch.ones(96)}, "holds .*norm"),
        ({"base_model.model.lm_head.weight": torch.ones(9999, 96)}, "adds 9679 tokens.*room"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(256)}, "holds .*magnitude"),
        ({f"{QUERY}.lora_A.weight".replace(".0.", ".2."): torch.ones(4, 96)}, "2 layers"),
        ({f"{QUERY}.lora_B.weight": None}, r"lacks .*q_proj\.lora_B"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 64)}, r"\[4, 64\].*need \[4, 96\]"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 96, dtype=torch.int8)}, "in I8"),
    ],
)
def test_weights_that_do_not_fit_the_model_are_refused(files, targets, changes, message):
    tensors = {name: t for name, t in (load(files.weights) | changes).items() if t is not None}
    with pytest.raises(AdapterError, match=message):
        replace(files, weights=save(tensors)).modules(targets)


def test_damaged_files_are_refused(files, targets):
    for damaged, message in [
        (replace(files, weights=files.weights[:-9]), "unreadable adapter_model.safetensors"),
        (replace(files, weights=save({})), "no tensors"),
        (replace(files, config=files.config[:-9]), "not valid JSON"),
        (replace(files, config=b"[]"), "not a JSON object"),
        (with_options(files, alpha_pattern={"(": 1}), "invalid pattern"),
        (with_options(files, r=8), "the rank in adapter_config.json"),
    ]:
        with pytest.raises(AdapterError, match=message):
            damaged.modules(targets)


def test_the_digest_covers_the_config_and_the_weights(files):
    others = with_options(files, lora_alpha=11), replace(files, weights=files.weights[:-1] + b"?")
    assert len({each.digest() for each in (files, *others)}) == 3
