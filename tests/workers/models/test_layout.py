"""Layers that differ from each other share one pool."""

import re
from dataclasses import replace

import pytest

from prefixserve.configs.engine import LoraSettings
from prefixserve.workers.models.architectures import gemma3, llama
from prefixserve.workers.models.architectures.config import FULL, SLIDING
from prefixserve.workers.models.architectures.registry import ARCHITECTURES
from prefixserve.workers.models.layers.layer import Layer
from prefixserve.workers.models.layout import CacheLayout, CacheSpec
from prefixserve.workers.models.lora import lora_targets
from support.checkpoints import random_model, save_model, tiny_config
from support.families import BACKENDS, assert_matches_transformers


def test_layers_of_each_window_form_groups_of_equal_depth():
    windows = [8, 8, None, 8, 8, None, 8]
    layout = CacheLayout.of({layer: CacheSpec(2, 16, each) for layer, each in enumerate(windows)})
    assert (layout.depth, layout.windows) == (2, (None, 8, 8, 8))
    places = [layout.locations[layer][:2] for layer in range(7)]
    assert places == [(1, 0), (1, 1), (0, 0), (2, 0), (2, 1), (0, 1), (3, 0)]


def test_narrow_layers_share_a_level_so_that_no_memory_is_wasted():
    specs = dict(enumerate(([CacheSpec(16, 256, 1024)] * 5 + [CacheSpec(4, 512)]) * 10))
    layout = CacheLayout.of(specs)
    needed = sum(spec.token_values for spec in specs.values())
    assert layout.block_values(1) * len(layout.windows) == needed
    assert len(set(layout.locations.values())) == 60


@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_with_different_heads_match_transformers_through_a_fork(
    backend, tmp_path, monkeypatch
):
    """A Gemma whose full layers come from another, with heads a third as large in all."""
    types = [FULL, SLIDING, FULL]
    fields = {"num_hidden_layers": 3, "layer_types": types, "sliding_window": 20}
    narrow = tiny_config("gemma3_text", **fields, head_dim=32, num_key_value_heads=1)
    oracle = random_model(tiny_config("gemma3_text", **fields, head_dim=48))
    donor = random_model(narrow, seed=1).model
    oracle.model.layers[0], oracle.model.layers[2] = donor.layers[0], donor.layers[2]
    rotaries = {FULL: donor.rotary_emb.forward, SLIDING: oracle.model.rotary_emb.forward}
    oracle.model.rotary_emb.forward = lambda x, at, kind: rotaries[kind](x, at, kind)

    def describe(config):
        own, other = gemma3.describe(config), gemma3.describe(replace(config, text=narrow))
        return replace(own, layers=(other.layers[0], own.layers[1], other.layers[2]))

    monkeypatch.setitem(ARCHITECTURES, "gemma3_text", describe)
    engine = assert_matches_transformers(save_model(tmp_path, oracle), backend, oracle, samples=2)
    decoder = engine.runner.decoder
    assert decoder.layout.locations == {0: (0, 0, 0, 64), 1: (1, 0, 0, 192), 2: (0, 0, 64, 128)}
    targets = lora_targets(decoder.model, LoraSettings()).layers
    assert [layer["self_attn.k_proj"] for layer in targets] == [(96, 32), (96, 96), (96, 32)]


def test_a_layer_may_have_only_a_feed_forward_or_only_a_mixer(tmp_path, monkeypatch):
    oracle = random_model(tiny_config())
    oracle.model.layers[0].self_attn.o_proj.weight.data.zero_()
    oracle.model.layers[1].mlp.down_proj.weight.data.zero_()

    def describe(config):
        model = llama.describe(config)
        first, second = model.layers
        return replace(model, layers=(Layer(first.branches[1]), Layer(second.branches[0])))

    monkeypatch.setitem(ARCHITECTURES, "llama", describe)
    unused = re.compile(r"layers\.0\.(input_layernorm|self_attn)|layers\.1\.(post_attention|mlp)")
    used = {name: each for name, each in oracle.state_dict().items() if not unused.search(name)}
    folder = save_model(tmp_path, oracle, state_dict=used)
    engine = assert_matches_transformers(folder, oracle=oracle)
    assert list(engine.runner.decoder.layout.locations) == [1]
