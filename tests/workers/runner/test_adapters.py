import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.models.checkpoint import ModelError
from support.adapters import adapter_in, peft_model, save_adapter
from support.checkpoints import save_tiny_model
from support.engines import ON_GPU, answer, make_engine, make_request, run

PROMPT = list(range(10, 50))
OPTIONS = {
    "plain": {},
    "rslora": {"r": 16, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "rank_pattern": {"k_proj": 1, r"layers\.1\.mlp\.(up|down)_proj": 7},
        "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 30, "up_proj": 2.5},
    },
    "one_layer": {"target_modules": ["gate_proj", "o_proj"], "layers_to_transform": [1]},
}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: save_adapter(root / name, tiny_model, seed, **options)
        for seed, (name, options) in enumerate(OPTIONS.items())
    }


def lora_engine(model, **settings):
    return make_engine(model, lora={"folder": "."} | settings, max_step_tokens=64)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return lora_engine(tiny_model)


def assert_matches(oracle, delta):
    with torch.no_grad():
        logits = oracle(torch.tensor([PROMPT + delta.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    best = logits.log_softmax(-1).max(-1)
    assert delta.token_ids == best.indices.tolist()
    assert [each.logprob for each in delta.logprobs] == pytest.approx(
        best.values.tolist(), abs=2e-4
    )


def requests_for(adapters, **fields):
    return [make_request(PROMPT, 12, adapter=each, logprobs=0, **fields) for each in adapters]


@pytest.mark.parametrize("name", OPTIONS)
def test_an_adapter_alone_matches_peft(engine, tiny_model, adapters, name):
    delta = answer(engine, PROMPT, 12, adapter=adapters[name], logprobs=0)
    assert_matches(peft_model(tiny_model, adapters[name]), delta)
    assert delta.token_ids != answer(engine, PROMPT, 12).token_ids


def test_four_adapters_and_the_base_share_steps_and_each_matches_peft(engine, tiny_model, adapters):
    mixed, before = [*adapters.values(), None], engine.stats.batch_sizes.get(8, 0)
    outputs = run(engine, *requests_for(mixed, salt="mixed", speculative=False))
    assert engine.stats.batch_sizes[8] > before
    for adapter, output in zip(mixed, outputs, strict=True):
        assert_matches(peft_model(tiny_model, adapter), output.deltas[0])


def test_an_adapter_matches_peft_on_a_model_with_biases_and_a_window(tmp_path):
    options = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    model = save_tiny_model(tmp_path / "model", "qwen2", **options)
    adapter = save_adapter(tmp_path / "adapter", model)
    delta = answer(lora_engine(model), PROMPT, 8, adapter=adapter, logprobs=0)
    assert_matches(peft_model(model, adapter), delta)


@pytest.mark.skipif(ON_GPU, reason="a GPU's matrix products vary with the batch")
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_more_adapters_than_slots_take_turns_and_answer_as_alone(tiny_model, adapters, device):
    engine = make_engine(
        tiny_model, device=device, max_step_tokens=64, lora={"folder": ".", "max_resident": 2}
    )
    order = [*adapters.values(), None, *reversed(adapters.values())]
    alone = [run(engine, request)[0].deltas[0] for request in requests_for(order, salt="alone")]
    together = [output.deltas[0] for output in run(engine, *requests_for(order))]
    if device == "cpu":
        assert together == alone
    assert [delta.token_ids for delta in together] == [delta.token_ids for delta in alone]
    assert len(engine.load().adapters) == 2


def test_the_least_recently_used_adapter_gives_up_its_slot(tiny_model, adapters):
    engine = lora_engine(tiny_model, max_resident=2)
    for name in ("plain", "rslora", "plain", "patterns"):
        answer(engine, PROMPT, 1, adapter=adapters[name])
    assert engine.load().adapters == {adapters["plain"].digest, adapters["patterns"].digest}


def test_beam_search_under_an_adapter_matches_peft(engine, tiny_model, adapters):
    expected = peft_model(tiny_model, adapters["plain"]).generate(
        torch.tensor([PROMPT]), num_beams=3, max_new_tokens=6, eos_token_id=None
    )
    delta = answer(engine, PROMPT, 6, adapter=adapters["plain"], beams=Beams(3))
    assert delta.token_ids == expected[0, len(PROMPT) :].tolist()


def test_blocks_are_reused_only_under_the_same_adapter_content(engine, tiny_model, tmp_path):
    def cached(adapter):
        [output] = run(engine, make_request(PROMPT, 1, adapter=adapter, salt="content"))
        return output.prefill.cached_tokens

    first = save_adapter(tmp_path / "a", tiny_model, seed=10)
    assert [cached(None), cached(first), cached(first)] == [0, 0, 32]
    assert cached(adapter_in(shutil.copytree(tmp_path / "a", tmp_path / "copy"))) == 32
    reloaded = save_adapter(tmp_path / "a", tiny_model, seed=11)
    assert (reloaded.name, reloaded.path) == (first.name, first.path)
    assert cached(reloaded) == 0


def test_files_that_differ_from_the_digest_are_refused(engine, adapters):
    swapped = replace(adapters["plain"], digest=b"of the files that were there before")
    with pytest.raises(InvalidRequest, match="'plain' has changed on disk"):
        engine.prepare(make_request(PROMPT, adapter=swapped))


def test_weights_that_are_not_finite_are_refused(engine, adapters, tmp_path):
    folder = shutil.copytree(adapters["plain"].path, tmp_path / "diverged")
    tensors = load_file(folder / "adapter_model.safetensors")
    tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"][3, 1] = torch.nan
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(InvalidRequest, match=r"not finite .* layer 1's mlp\.up_proj"):
        engine.prepare(make_request(PROMPT, adapter=adapter_in(folder)))


def test_an_adapter_of_the_config_that_cannot_be_served_stops_the_start_up(tiny_model, adapters):
    with pytest.raises(ModelError, match=r"adapter 'big' .* rank 16 .* lora\.max_rank, 8"):
        lora_engine(tiny_model, adapters={"big": adapters["rslora"].path}, max_rank=8)
