"""With `batch_invariant`, no bit of a row depends on its batch. Without it, some do."""

from unittest import mock

import pytest
import torch

from prefixserve.kernels.cuda.backend import CudaKernels
from prefixserve.kernels.interface import Heads, LoraBank
from prefixserve.workers.building import assembly
from support.adapters import save_adapter
from support.backends import CUDA, ON_GPU, assert_close, backend
from support.checkpoints import HYBRID, save_tiny_model
from support.engines import answer, make_engine, make_request, run
from support.fake_runner import FixedCosts
from support.gpu_ways import taking
from support.paged import PagedSequences, random_qkv
from support.quantised import random_quantised

both_modes = pytest.mark.parametrize("invariant", [True] if ON_GPU else [True, False])
SMALL = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16}
SMALL |= {"num_attention_heads": 2, "num_experts_per_tok": 2, "head_dim": 16}
FAMILIES = {
    "recurrent layers and experts": HYBRID
    | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "num_key_value_heads": 1}
    | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 3}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    | {"shared_expert_intermediate_size": 16},
    "latent attention": {"model_type": "deepseek_v3", "num_hidden_layers": 1, "q_lora_rank": 16}
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    | {"num_key_value_heads": 2},
}


def kernels_in_mode(invariant, dtype="float16", cache_dtype=None):
    usual = backend(f"{CUDA}-{dtype}")
    return CudaKernels(usual.dtype, usual.gpu, cache_dtype, invariant)


def all_equal(results):
    return all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize(
    ("form", "invariant"), [("plain", True), ("q4_0", True), *[("q4_0", False)] * (not ON_GPU)]
)
def test_a_matmul_sums_alike_in_every_tiling(form, invariant):
    kernels, weight = kernels_in_mode(invariant), random_quantised("q4_0", 24, 1120)
    matrix = kernels.pack(weight.dequantised() if form == "plain" else weight, torch.randn(24))
    x, results = torch.randn(130, 1120).to(kernels.device, kernels.dtype), []
    for rows in (1, 20, 70, 130):
        out = torch.empty(rows, 24, device=kernels.device)
        kernels.linear(x[-rows:], matrix, out)
        results.append(out[-1])
    assert all_equal(results) == invariant
    expected = weight.dequantised() @ x[-1].float().cpu() + matrix.bias.cpu()
    assert_close(results[-1], expected, kernels.dtype)


def test_the_persistent_matmul_gives_a_row_the_bits_that_it_has_alone():
    kernels = kernels_in_mode(True)
    if kernels.gpu.capability != (9, 0):
        pytest.skip("only Hopper takes this way")
    outputs = 128 * kernels.gpu.processors + 8
    weight, bias = torch.randn(outputs, 200) / 8, torch.randn(outputs)
    matrix, x = kernels.pack(weight, bias), torch.randn(260, 200).to(kernels.device, kernels.dtype)
    together, alone = x.new_full((261, outputs), 7), x.new_empty(1, outputs)
    with taking(kernels, "persistent"):
        kernels.linear(x, matrix, together[:-1])
    kernels.linear(x[-1:], matrix, alone)
    assert_close(together[:-1], x.float().cpu() @ weight.T + bias)
    assert torch.equal(together[-2:-1], alone) and (together[-1] == 7).all()


@both_modes
def test_an_adapter_sums_alike_in_any_batch(invariant):
    kernels, results = kernels_in_mode(invariant, "float32"), []
    down, up, x = (torch.randn(n, 8, 300, device=kernels.device) for n in (1, 1, 5))
    ints = torch.zeros(40, dtype=torch.int32, device=kernels.device)
    for rows in (1, 40):
        out = x.new_zeros(rows, 300)
        kernels.add_lora(
            x.flatten(0, 1)[-rows:], LoraBank(down, up, ints[:1] + 8), ints[:rows], out
        )
        results.append(out[-1])
    assert all_equal(results) == invariant


@both_modes
@pytest.mark.parametrize(
    ("heads", "length", "window"),
    [(Heads(2, 1, 16), 8210, 1100), (Heads(2, 1, 32, latent=16), 1040, 520)],
    ids=["past the last split", "latent, a window"],
)
def test_attention_sums_alike_however_it_is_chunked_cut_and_batched(
    monkeypatch, invariant, heads, length, window
):
    kernels = kernels_in_mode(invariant)
    sequences = [random_qkv(count, heads, kernels.dtype) for count in (70, length)]
    paged = PagedSequences(kernels, heads, sequences, window=window)
    paged.cache.normal_()
    paged.sinks = torch.randn(heads.queries, device=kernels.device)

    def last_row(counts, processors):
        monkeypatch.setattr(kernels.gpu, "processors", processors)
        paged.fed = [0, length - counts[1]]
        return paged.feed(counts, padding=1)[-1]

    # The chunk comes first, since it stores its keys. It begins in another split than it ends in.
    # On one processor the longer context's tile stays whole, and on four it is cut.
    results = [last_row((70, 30), 1), last_row((0, 1), 4)]
    assert all_equal(results) == invariant
    if invariant:
        paged.kernels = kernels_in_mode(False)
        assert_close(results[0], last_row((0, 1), 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_gets_the_same_bits_alone_and_chunked_among_others(family, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", **SMALL | FAMILIES[family])
    adapter = save_adapter(tmp_path / "adapter", model, target_modules=["o_proj"])
    kernels = kernels_in_mode(True, "bfloat16" if ON_GPU else "float32")
    for in_cublas in ("matmul", "batched_matmul"):
        monkeypatch.setattr(kernels.gpu, in_cublas, None)
    monkeypatch.setattr(assembly, "calibrate", lambda *_: FixedCosts())
    lora = {"folder": ".", "max_resident": 1, "max_rank": 4}
    engine = make_engine(model, kernels, max_step_tokens=20, graphs={"enabled": False}, lora=lora)
    engine.runner.asynchronous = True  # as on a GPU, also where it is emulated
    prompt, fields = range(10, 28), {"logprobs": 20, "adapter": adapter}

    alone = answer(engine, prompt, 3, speculative=False, **fields)
    request = make_request(prompt, 3, prediction=alone.token_ids, **fields)
    *_, output = run(engine, make_request(range(40, 59), 2), request)
    assert output.deltas[0].logprobs == alone.logprobs
    assert engine.stats.accepted_drafts
    assert output.prefill.cached_tokens == 16


def test_the_setting_reaches_the_back_end_and_the_workers_identity(tiny_model, monkeypatch):
    usual, stop = backend(f"{CUDA}-float32"), mock.Mock(side_effect=InterruptedError)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("prefixserve.kernels.cuda.backend.Gpu", lambda: usual.gpu)
    monkeypatch.setattr(assembly, "open_source", stop)
    with pytest.raises(InterruptedError):
        make_engine(tiny_model, device="cuda", batch_invariant=True)
    kernels = stop.call_args.args[1]
    assert kernels.batch_invariant and kernels.version != usual.version
