"""GGUF files against llama.cpp's recorded logprobs, `gguf`'s decoders, and transformers."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from prefixserve.kernels.quantised import Quantised
from prefixserve.workers.models.checkpoint import Checkpoint
from prefixserve.workers.models.checkpoint.gguf.families import FAMILIES
from prefixserve.workers.models.checkpoint.gguf.file import FLOAT_TYPES, TYPES
from prefixserve.workers.models.loading.gguf.blocks import LOADED_BITS, decode
from prefixserve.workers.models.loading.gguf.rows import read_rows
from support.adapters import peft_model, save_adapter
from support.backends import backend
from support.checkpoints import VOCABULARY, save_model
from support.engines import answer, make_request, run
from support.fake_runner import FixedCosts
from support.gguf_files import (
    PROMPT,
    GgufContent,
    all_logprobs,
    encode,
    oracle_logprobs,
    quick_engine,
)
from support.gguf_samples import SAMPLE_PROMPT, records, sample


def test_every_architecture_has_a_sample():
    assert {record["architecture"] for record in records().values()} == set(FAMILIES)


@pytest.mark.parametrize("family", records())
def test_each_family_gives_the_logprobs_of_llama_cpp(family, tmp_path):
    file = sample(family).write(tmp_path / "model.gguf")
    engine = quick_engine(file, backend("cpu-float32"), max_context_tokens=256)
    ours = dict(answer(engine, SAMPLE_PROMPT, 1, logprobs=VOCABULARY).logprobs[0].top)
    expected = {int(id): logprob for id, logprob in records()[family]["logprobs"].items()}
    assert {id: ours[id] for id in expected} == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("kind", [each for each in TYPES if each not in FLOAT_TYPES])
def test_each_type_decodes_to_the_bits_that_gguf_gives(kind, tmp_path):
    kind = gguf.GGMLQuantizationType[kind]
    blocks = encode(np.random.default_rng(0).normal(size=(7, 512)).astype(np.float32), kind)
    content = GgufContent({"general.architecture": "llama"}, {"matrix": (blocks, kind)})
    stored = Checkpoint.open(content.write(tmp_path / "one.gguf")).file.tensors["matrix"]
    assert np.array_equal(read_rows(stored).dequantised(), gguf.dequantize(blocks, kind))


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("mistral", TYPES[::2]),
        ("mistral", TYPES[1::2]),
        ("llama", ["Q4_K"]),  # whose queries and keys are reordered within one tensor
        ("qwen3_5_text", ["Q6_K", "Q4_0"]),  # whose columns are too
        ("deepseek_v3", ["Q8_0", "Q5_1", "F16"]),
        ("gpt_oss", ["MXFP4", "Q8_0"]),
    ],
)
def test_a_split_file_of_mixed_types_gives_the_logprobs_of_its_float_twin(family, kinds, tmp_path):
    content = sample(family).encoded(*kinds)
    assert {kind.name for _, kind in content.tensors.values()} >= {*kinds[:1], *kinds[-1:]}
    content.write(tmp_path / "model.gguf", split_tensors=9)
    last = max(tmp_path.iterdir())
    twin = all_logprobs(content.decoded().write(tmp_path / "twin.gguf"))
    torch.testing.assert_close(all_logprobs(last, "reference"), twin, atol=1e-3, rtol=0)
    assert (all_logprobs(last) - twin).abs().mean() < 0.05  # the CPU kernels round activations


def test_an_adapter_of_the_original_is_pefts_over_the_decoded_weights(tmp_path):
    """It knows nothing of the order that the file gives the rows of queries and keys."""
    file = sample().encoded("Q4_K", "Q6_K", "Q8_0").write(tmp_path / "model.gguf")
    decoded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf")
    plain = transformers.AutoModelForCausalLM.from_config(Checkpoint.open(file).config)
    plain.load_state_dict(decoded.state_dict())
    twin = save_model(tmp_path / "twin", plain)
    adapter = save_adapter(tmp_path / "adapter", twin)
    expected = oracle_logprobs(peft_model(twin, adapter))[-1]
    assert (expected - oracle_logprobs(plain.eval())[-1]).abs().mean() > 0.2
    for kernels, most in (("reference", 1e-4), ("cpu", 0.05)):
        engine = quick_engine(file, backend(f"{kernels}-float32"), lora={"folder": str(tmp_path)})
        [entry] = answer(engine, PROMPT, 1, adapter=adapter, logprobs=VOCABULARY).logprobs
        ours = torch.tensor([value for _, value in sorted(entry.top)])
        assert (ours - expected).abs().mean() < most


def test_no_bit_depends_on_the_batch_the_chunks_the_threads_or_a_quantised_draft_model(tmp_path):
    def answers(engine, *lengths):
        requests = [make_request(PROMPT[-n:], 12, n % 2, logprobs=VOCABULARY) for n in lengths]
        return [output.deltas for output in run(engine, *requests)]

    content, lengths = sample("mixtral"), (1, 18, 47, 80)
    file = content.encoded(*TYPES).write(tmp_path / "model.gguf")
    plain = quick_engine(file, max_step_tokens=128, speculation={"drafter": "none"})
    alone = [answers(plain, length)[0] for length in lengths]

    draft = GgufContent.read(file).decoded().encoded("Q4_0").write(tmp_path / "draft.gguf")
    speculation = {"drafter": "model", "draft_model": draft}
    busy = quick_engine(file, max_step_tokens=23, threads=2, speculation=speculation)
    busy.speculator._drafters[1]._costs = FixedCosts(0.001)
    assert answers(busy, *lengths) == alone
    assert 0 < busy.stats.accepted_drafts < busy.stats.drafts


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantising_at_load_gives_the_bits_of_a_file_that_gguf_quantised(kind, tmp_path):
    content = sample("mixtral")
    tables = {k: v for k, v in content.encoded("Q8_0").tensors.items() if "blk" not in k}
    quantised = content.encoded(kind).changed(tensors=tables).write(tmp_path / "quantised.gguf")
    at_load = all_logprobs(content.write(tmp_path / "floats.gguf"), quantization=kind.lower())
    assert torch.equal(at_load, all_logprobs(quantised, quantization="gguf"))


def test_quantising_safetensors_at_load_gives_the_logprobs_of_rounded_weights(tiny_model):
    model = peft_model(tiny_model)
    for name, weight in model.state_dict().items():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q4_0" if "layers" in name else "Q8_0"]
            weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = all_logprobs(tiny_model, "reference", quantization="q4_0")
    torch.testing.assert_close(ours, oracle_logprobs(model), atol=1e-3, rtol=0)


CPU_BITS = {"Q2_K": 2.625, "Q3_K": 3.5625, "IQ2_XXS": 3.25, "IQ2_XS": 3.375, "IQ2_S": 3.375}
CPU_BITS |= {"IQ3_XXS": 4.25, "IQ3_S": 4.1875}


@pytest.mark.parametrize(("kind", "bits"), CPU_BITS.items())
def test_a_small_type_stays_small_and_exact_in_the_cpus_layout(kind, bits):
    stored_as = gguf.GGMLQuantizationType[kind]
    blocks = encode(np.random.default_rng(0).normal(size=(128, 1024)).astype(np.float32), stored_as)
    weight = Quantised.of(lambda rows: decode(kind, torch.from_numpy(blocks)[rows]), 128, 1024)
    kernels = backend("cpu-float32")
    table = kernels.pack(weight)
    assert table.data.nbytes * 8 / (128 * 1024) < bits + 0.03
    assert bits <= LOADED_BITS.get(kind, bits)  # which `check` budgets for
    rows = torch.empty(128, 1024)
    kernels.embed(torch.arange(128, dtype=torch.int32), table, 1.0, rows)
    assert np.array_equal(rows, gguf.dequantize(blocks, stored_as))
