"""Heads beside tiers, quantised and GGUF models, adapters, images and weight updates."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType

from prefixserve.deploy.llm import LLM, SamplingParams
from support.adapters import save_adapter
from support.checkpoints import HYBRID, random_model, save_model, tiny_config
from support.drafting import assert_drafts_match, drafting_engine, free_heads, record_drafts
from support.engines import make_request, run
from support.gguf_files import GgufContent, quick_engine
from support.gguf_samples import sample, tokenizer_keys
from support.heads import DFlash, Eagle3, Mtp
from support.images import noise
from support.tiered import Worker, evict_all
from support.vision_families import ServedFamily

NO_DRAFTS = {"drafter": "none"}
ATTENDING_LAST = HYBRID | {"layer_types": ["linear_attention"] * 2 + ["full_attention"]}
PROMPT = list(range(5, 75))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    oracle = Mtp(random_model(tiny_config(**ATTENDING_LAST)))
    return oracle, oracle.add_to(save_model(tmp_path_factory.mktemp("hybrid"), oracle.target))


def assert_same_answers(engine, plain, *requests):
    assert [each.deltas for each in run(engine, *requests)] == [
        each.deltas for each in run(plain, *requests)
    ]
    assert engine.stats.accepted_drafts


@pytest.mark.anyio
async def test_drafts_after_a_load_from_disk_have_the_bits_of_those_after_computing(
    hybrid, tmp_path
):
    drafted, cached = [], []
    for _ in range(2):  # the second worker has only what the first one left on the disk
        engine = drafting_engine(hybrid[1], costs=(0.1, 0.01), kv_disk={"path": str(tmp_path)})
        record = record_drafts(engine.runner)
        async with Worker(engine) as worker:
            output = await worker.run(make_request(PROMPT[:65], 12, 4.0))
            await worker.settle()
        drafted.append(torch.stack([row for each in record for row in each.logits]))
        cached.append(output.prefill.cached_tokens)
    assert cached == [0, 64]
    assert torch.equal(*drafted)


@pytest.mark.anyio
async def test_the_host_tier_saves_a_block_before_a_head_drafts_into_it(tmp_path):
    oracle = Eagle3(random_model(tiny_config()))
    model, head = save_model(tmp_path / "target", oracle.target), oracle.save(tmp_path / "head")
    settings = {"kv_cache_gb": 8 * 50_000 / 2**30, "kv_host_gb": 0.01, "max_context_tokens": 112}
    engine = drafting_engine(model, head=head, costs=(0.1, 0.01), **settings)
    record = record_drafts(engine.runner)
    again = make_request(PROMPT, 6, 4.0, seed=1)
    async with Worker(engine) as worker:
        await worker.run(make_request(PROMPT, 1))
        await worker.run(make_request([9], 110, 4.0))  # its drafts evict the prompt's blocks
        await worker.call(evict_all)
        record.clear()
        output = await worker.run(again)
    assert output.prefill.cached_tokens == 64
    assert_drafts_match(record, [again], [output], oracle)


def test_workers_with_different_heads_share_no_blocks(tmp_path):
    target = random_model(tiny_config())
    model = save_model(tmp_path / "target", target)
    heads = [Eagle3(target, norm_output=on).save(tmp_path / str(on)) for on in (False, True)]
    first, second = (drafting_engine(model, head=head).worker_info for head in heads)
    assert first.identity == second.identity  # routers hash alike
    [difference] = first.worker_identity.differences(second.worker_identity)
    assert "with the head eagle3" in difference


def test_a_quantised_model_and_an_adapter_keep_their_answers(tmp_path):
    target = random_model(tiny_config())
    model, head = save_model(tmp_path / "target", target), Eagle3(target).save(tmp_path / "head")
    adapter = save_adapter(tmp_path / "adapter", model, 1, target_modules=["q_proj", "lm_head"])
    settings = {"quantization": "q8_0", "lora": {"folder": str(tmp_path)}}
    requests = [make_request(PROMPT, 20, 4.0, logprobs=2, adapter=each) for each in (adapter, None)]
    plain = quick_engine(model, speculation=NO_DRAFTS, **settings)
    assert_same_answers(drafting_engine(model, head=head, **settings), plain, *requests)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_images_keep_their_answers_in_overlapped_steps(family, tmp_path):
    """Qwen's images move the rotary positions, and Gemma's attend in both directions."""
    served = ServedFamily(family, tmp_path)
    head = Eagle3(served.oracle.model).save(tmp_path / "head")
    engine = drafting_engine(served.model, head=head, overlaps=True, max_step_tokens=256)
    request = served.request("See", noise(0, (40, 56)), "this", max_tokens=20, temperature=4.0)
    assert_same_answers(engine, served.engine(), request)


def test_a_gguf_file_drafts_with_its_own_mtp_block(tmp_path):
    """`bench/conformance/heads.py` checks the logits, on files from llama.cpp's converter."""
    content = sample("glm4_moe")
    layers, size = 2, content.metadata["glm4moe.embedding_length"]
    last, added = f"blk.{layers - 1}.", f"blk.{layers}."
    block = {k.replace(last, added): v for k, v in content.tensors.items() if k.startswith(last)}
    own = dict.fromkeys(("enorm", "hnorm", "shared_head_norm"), np.ones(size, np.float32))
    own["eh_proj"] = np.eye(size, 2 * size, dtype=np.float32)
    block |= {f"{added}nextn.{k}.weight": (v, GGMLQuantizationType.F32) for k, v in own.items()}
    keys = {"glm4moe.block_count": layers + 1, "glm4moe.nextn_predict_layers": 1}
    file = content.changed(keys, block).encoded("Q8_0").write(tmp_path / "model.gguf")
    plain = quick_engine(file, speculation=NO_DRAFTS)
    assert_same_answers(drafting_engine(file), plain, make_request(PROMPT, 20, 6.0, logprobs=2))


def test_a_head_in_a_gguf_file_of_its_own(tmp_path):
    oracle = DFlash(random_model(tiny_config()), outputs=250, markov_rank=16)
    names = {"layers.": "blk.", "self_attn.o_proj": "attn_output", "self_attn.": "attn_"}
    names |= {"mlp.": "ffn_", "_proj": "", "input_layernorm": "attn_norm", "lm_head": "output"}
    names |= {"post_attention_layernorm": "ffn_norm", "hidden_norm": "enc.output_norm"}
    names |= {"markov_head.": "", "confidence_head.proj": "conf_proj"}
    tensors = {"d2t": (oracle.ids.numpy(), GGMLQuantizationType.I64)}
    for name, tensor in oracle.state_dict().items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        name = "output_norm.weight" if name == "norm.weight" else name
        tensors[name] = tensor.numpy(), GGMLQuantizationType.F32
    keys = {"block_count": 2, "context_length": 2048, "embedding_length": 96, "block_size": 4}
    keys |= {"feed_forward_length": 160, "attention.head_count": 4, "attention.key_length": 32}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "target_layers": oracle.taps}
    keys["sample_from_anchor"] = True
    metadata = {f"dflash.{key}": value for key, value in keys.items()} | tokenizer_keys()
    metadata |= {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": oracle.MASK}
    head = GgufContent(metadata, tensors).write(tmp_path / "head.gguf")
    engine = drafting_engine(save_model(tmp_path / "target", oracle.target), head=head)
    record, request = record_drafts(engine.runner), make_request(PROMPT, 8, 4.0)
    assert_drafts_match(record, [request], run(engine, request), oracle)


@pytest.mark.usefixtures("no_calibration")
def test_an_update_brings_its_own_head_or_keeps_the_old_one(hybrid, tmp_path):
    old, model = hybrid
    new = Mtp(random_model(tiny_config(**ATTENDING_LAST), seed=5))
    without_head = save_model(tmp_path / "without", new.target)
    new.layer.eh_proj.weight.neg_()
    with_head = new.add_to(shutil.copytree(without_head, tmp_path / "with"))
    kept = Mtp(new.target)
    kept.load_state_dict(old.state_dict())
    params = SamplingParams(max_tokens=8, temperature=4.0, seed=0, ignore_eos=True)
    with free_heads(), LLM(model, device="cpu", threads=1, kv_cache_gb=0.02) as llm:
        record = record_drafts(llm._local.generator.loop._engine.runner)
        for folder, oracle in ((without_head, kept), (with_head, new)):
            llm.update_weights(str(Path(folder)))
            llm.sleep(2)
            llm.wake_up()
            record.clear()
            [output] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
            first = record[0]
            text = [*PROMPT, *output.outputs[0].token_ids][: first.length]
            torch.testing.assert_close(
                first.logits[0], oracle.logits(text, [])[0], atol=2e-3, rtol=0
            )
