"""Any number of ranks gives the bits of one.

`bench/conformance/parallel_families.py` tries every family.
"""

import asyncio
from contextlib import closing
from dataclasses import replace
from hashlib import sha256

import pytest
import torch

from prefixserve.workers.common.protocol.requests import Media
from prefixserve.workers.parallel.group import Leader
from support.adapters import save_adapter, save_with_new_tokens
from support.checkpoints import HYBRID, VOCABULARY, save_model, save_tiny_model
from support.engines import make_request, run
from support.fake_runner import FixedCosts
from support.gguf_families import family_model
from support.gguf_samples import sample
from support.images import Oracle, encoded, noise, turn
from support.quantised_checkpoints import save_quantised
from support.ranks import ForkingLauncher, all_logits, assert_equals_one_rank, engine_on
from support.tiered import Worker, evict_all
from support.vision_families import ServedFamily

# No width is a multiple of four, and the models have two KV heads.
UNEVEN = {"hidden_size": 70, "intermediate_size": 45, "moe_intermediate_size": 22}
FAMILIES = {  # between them they have every kind of layer
    "gemma4_text": UNEVEN,
    "gemma4_text small": UNEVEN,
    "deepseek_v3": UNEVEN | {"num_attention_heads": 4, "num_key_value_heads": 4},
    "minimax_m2": UNEVEN,
    "gpt_oss": UNEVEN,
    "qwen3_5_moe_text": UNEVEN,
    "nemotron_h experts": UNEVEN,
    "lfm2_moe": UNEVEN | {"hidden_size": 72},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_layer_on_four_ranks(family, four, tmp_path):
    model = family_model(family, **FAMILIES[family]).to(torch.bfloat16)
    assert_equals_one_rank(four, save_model(tmp_path, model))


def test_a_delta_net_whose_projections_lie_group_by_group(two, tmp_path):
    fields = HYBRID | {"model_type": "qwen3_next", "num_experts": 0}
    assert_equals_one_rank(two, save_tiny_model(tmp_path, **fields))


def test_ranks_on_several_machines_exchange_over_gloo(tmp_path):
    model = save_model(tmp_path, family_model("gemma4_text small", **UNEVEN | {"hidden_size": 71}))
    with closing(Leader(2, ForkingLauncher("another machine"))) as leader:
        engine = assert_equals_one_rank(leader, model)
    assert type(engine.runner.local.decoder.exchange).__name__ == "DistributedExchange"


def test_quantised_safetensors_beside_weights_quantised_as_they_load(two, tiny_model, tmp_path):
    assert_equals_one_rank(two, save_quantised(tiny_model, tmp_path, "GPTQ with act-order")[0])
    assert_equals_one_rank(two, tiny_model, quantization="q4_0", kv_cache_dtype="int8")


def test_a_gguf_file_of_mixed_types_and_reordered_heads(two, tmp_path):
    content = sample("qwen3_5_text").encoded("Q4_K", "F16", "Q6_K")
    assert_equals_one_rank(two, content.write(tmp_path / "model.gguf"))


def test_adapters_that_take_turns_in_one_slot(four, tiny_model, tmp_path):
    first = save_adapter(tmp_path / "first", tiny_model, 1)
    tables = {"target_modules": ["q_proj", "lm_head"], "trainable_token_indices": [11, 12]}
    second = save_adapter(tmp_path / "second", tiny_model, 2, **tables)

    def observe(engine):
        answers = [all_logits(engine, adapter=each) for each in (first, second, None, first)]
        assert answers[0] == answers[3] != answers[1] != answers[2]
        return answers

    lora = {"folder": str(tmp_path), "max_resident": 1}
    assert_equals_one_rank(four, tiny_model, observe, lora=lora)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on resized tables
def test_an_adapter_that_adds_tokens(four, tiny_model, tmp_path):
    adapter = save_with_new_tokens(tmp_path, tiny_model)
    request = make_request([5, VOCABULARY + 2, 6], 4, adapter=adapter, logprobs=VOCABULARY + 3)

    def observe(engine):
        return run(engine, request)[0].deltas

    assert_equals_one_rank(four, tiny_model, observe, lora={"folder": "."})


@pytest.mark.parametrize("heads", [4, 3], ids=["split", "on rank 0"])
def test_a_draft_model(heads, two, tiny_model, tmp_path):
    shape = {"num_attention_heads": heads, "num_key_value_heads": 1, "num_hidden_layers": 1}
    speculation = {"drafter": "model", "draft_model": save_tiny_model(tmp_path, **shape)}

    def observe(engine):
        engine.speculator._drafters[1]._costs = FixedCosts(0.001)
        [output] = run(engine, make_request(range(5, 25), 12, logprobs=VOCABULARY))
        assert engine.stats.drafts > 0
        return output.deltas, engine.stats.drafts

    assert_equals_one_rank(two, tiny_model, observe, speculation=speculation)


def test_overlapped_steps_whose_tokens_stay_on_each_rank(two, tiny_model):
    def observe(engine):
        engine.runner.asynchronous = True
        common = {"temperature": 1.0, "logprobs": 3}
        outputs = run(
            engine,
            make_request([5, 6], 20, n=2, repetition_penalty=1.3, **common),
            make_request([7], 9, grammar="start: /[a-f]{30}/", token_ids={2}, **common),
            make_request(range(9, 49), 14, prompt_logprobs=True, **common),
        )
        return [(output.deltas, output.prefill.logprobs) for output in outputs]

    assert_equals_one_rank(two, tiny_model, observe, speculation={"drafter": "none"})


def test_a_seed_that_messagepack_cannot_hold(two, tiny_model):
    def observe(engine):
        request = make_request([5, 6], 4, temperature=1.0)
        request = replace(request, sampling=replace(request.sampling, seed=2**70))
        return run(engine, request)[0].deltas

    assert_equals_one_rank(two, tiny_model, observe)


@pytest.mark.parametrize("stages", [1, 2])
def test_every_ranks_blocks_and_state_come_back_from_host_memory_and_disk(stages, four, tmp_path):
    model = save_tiny_model(tmp_path / "model", **HYBRID)
    request, other = (make_request([id] * 40, 4, 1.0, logprobs=5) for id in (5, 6))
    settings = {"kv_disk": {"path": str(tmp_path / "kv")}, "speculation": {"drafter": "none"}}
    [expected] = run(engine_on(None, model), request)

    def worker(**more):  # to which computing seems slow
        return Worker(engine_on(four, model, costs=(0.01, 0.1), stages=stages, **settings | more))

    async def check(worker, tier):
        output = await worker.run(request)
        assert (output.prefill.cached_tokens, output.deltas) == (32, expected.deltas)
        assert worker.tiers.stats[tier].loads == 1
        await worker.settle()

    async def main():
        async with worker(kv_host_gb=0.05) as first:
            await first.run(request)
            await first.call(evict_all)
            await first.run(other)
            await check(first, "host")
        async with worker() as restarted:
            await check(restarted, "disk")

    asyncio.run(main())


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4_small"])
def test_image_positions_deepstack_and_two_way_attention_on_every_rank(two, name, tmp_path):
    family = ServedFamily(name, tmp_path)

    def observe(engine):
        return run(engine, family.request(noise(), "or", noise(1, (20, 45)), "?"))[0].deltas

    for stages in (1, 2):
        assert_equals_one_rank(two, family.model, observe, stages=stages, max_step_tokens=27)


def test_an_image_that_only_rank_0_encodes(two, tiny_vision_model):
    oracle, image = Oracle(tiny_vision_model), noise()
    prompt = oracle.inputs([turn(image, "What?")], [image])["input_ids"][0].tolist()
    first, *_, last = (at for at, id in enumerate(prompt) if id == oracle.processor.image_token_id)
    media = Media(sha256(data := encoded(image)).digest(), first, last + 1 - first, data)

    def observe(engine):
        return run(engine, make_request(prompt, 3, media=(media,), logprobs=5))[0].deltas

    assert_equals_one_rank(two, tiny_vision_model, observe)
