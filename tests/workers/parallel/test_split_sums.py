"""In the default GPU mode, ranks split sums, and a layer then needs only two collectives.

The reference back end takes that way here, over gloo, since it is quick and rounds little.
"""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from prefixserve.kernels.exchange import Rank
from prefixserve.kernels.quantised import Quantised
from prefixserve.workers.models.loading.input_shards import IndivisibleInputs, input_shard
from prefixserve.workers.parallel.exchanges import _may_split_sums
from prefixserve.workers.parallel.group import Leader
from support.adapters import save_adapter
from support.checkpoints import save_model, save_tiny_model
from support.engines import answer
from support.gguf_families import family_model
from support.gguf_samples import sample
from support.quantised import SHAPES, random_quantised
from support.quantised_checkpoints import save_mxfp4, save_quantised
from support.ranks import (
    ForkingLauncher,
    engine_on,
    follow_splitting_sums,
    logprob_table,
    splitting_sums,
)

SETTINGS = {"device": "reference", "speculation": {"drafter": "none"}}


@pytest.fixture(scope="module")
def ranks():
    launcher = ForkingLauncher(life=follow_splitting_sums)
    with splitting_sums(), closing(Leader(2, launcher)) as leader:
        yield leader


def collectives(leader, model, adapter=None, **settings):
    """Check the logits against one rank's. Return the all-reduces and gathers in all layers."""
    expected = logprob_table(engine_on(None, model, **SETTINGS, **settings), adapter=adapter)
    engine = engine_on(leader, model, **SETTINGS, **settings)
    torch.testing.assert_close(logprob_table(engine, adapter=adapter), expected, atol=2e-4, rtol=0)
    exchange = engine.runner.local.decoder.exchange
    with mock.patch.object(exchange, "_group", wraps=exchange._group) as group:
        answer(engine, [5], 1, adapter=adapter)
    calls = Counter(name for name, *_ in group.method_calls)
    # The embeddings take one all-reduce, and the logits one gather.
    return calls["allreduce"] - 1, calls["_allgather_base"] - 1


def test_a_dense_layer_has_two_all_reduces_with_biases_and_an_adapter(ranks, tmp_path):
    model = save_model(
        tmp_path / "model", family_model("llama", intermediate_size=45, mlp_bias=True)
    )
    adapter = save_adapter(tmp_path / "adapter", model, target_modules="all-linear")
    assert collectives(ranks, model, adapter, lora={"folder": str(tmp_path)}) == (4, 0)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_5_moe_text", (4, 0)),  # a delta net, and a gated shared expert
        ("deepseek_v3", (4, 0)),  # latent attention
        ("nemotron_h experts", (4, 2)),  # three layers of one branch; the experts are latent
    ],
)
def test_other_kinds_of_layer(family, expected, ranks, tmp_path):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}
    model = family_model(family, **heads if family == "deepseek_v3" else {})
    assert collectives(ranks, save_model(tmp_path, model)) == expected


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [("AWQ", (4, 0)), ("FP8 by block", (4, 0)), ("GPTQ with act-order", (0, 8))],
)
def test_quantised_experts_are_split_unless_their_groups_are_scattered(
    scheme, expected, ranks, tmp_path
):
    plain = save_tiny_model(tmp_path / "plain", "mixtral", num_local_experts=3)
    assert collectives(ranks, save_quantised(plain, tmp_path, scheme)[0]) == expected


def test_mxfp4_experts_with_biases(ranks, tmp_path):
    plain = save_model(tmp_path / "plain", family_model("gpt_oss", intermediate_size=96))
    assert collectives(ranks, save_mxfp4(plain, tmp_path)[0]) == (4, 0)


def test_a_gguf_file_with_reordered_heads_and_weights_quantised_as_they_load(
    ranks, tiny_model, tmp_path
):
    path = sample("qwen3_5_text").encoded("Q4_K", "Q6_K").write(tmp_path / "model.gguf")
    assert collectives(ranks, path) == (4, 0)
    assert collectives(ranks, tiny_model, quantization="q4_0") == (4, 0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [2, 3, 16])
def test_the_shards_of_any_format_have_exactly_the_values_of_the_whole(shape, size):
    scattered = random_quantised(shape, 3, 768, torch.Generator().manual_seed(0))
    weight = Quantised.of(lambda rows: replace(scattered.parts[0].read(rows), order=None), 3, 768)
    shards = [input_shard(weight, Rank(index, size)) for index in range(size)]
    assert torch.equal(torch.cat([each.dequantised() for each in shards], 1), weight.dequantised())
    for shard in shards:
        spans = {factor.span for factor in shard.parts[0].sample.scales}
        assert all(span in (16, shard.inputs) or span % 32 == 0 for span in spans)


def test_every_rank_declines_a_weight_that_only_some_could_cut():
    weight = random_quantised("q8_0", 3, 96)
    for index in range(4):  # The first and the last shard lie within one group.
        with pytest.raises(IndivisibleInputs):
            input_shard(weight, Rank(index, 4))


def test_only_the_default_gpu_mode_splits_sums():
    assert _may_split_sums(SimpleNamespace(name="cuda", batch_invariant=False))
    assert not _may_split_sums(SimpleNamespace(name="cuda", batch_invariant=True))
    assert not _may_split_sums(SimpleNamespace(name="cpu"))
