"""FlashAttention, FlashInfer and flash-linear-attention as ways of the tuner, by stand-ins."""

from dataclasses import replace
from itertools import count

import pytest
import torch

from prefixserve.kernels.cuda.attention import libraries
from prefixserve.kernels.cuda.backend import CudaKernels
from prefixserve.kernels.cuda.libraries import installed_libraries
from prefixserve.kernels.cuda.tuning import Tuner
from prefixserve.kernels.interface import Heads
from prefixserve.kernels.recurrent import Recurrence
from prefixserve.workers.building import assembly
from support.backends import CUDA, assert_close, backend
from support.checkpoints import HYBRID, save_tiny_model
from support.engines import make_engine, make_request, run
from support.fake_runner import FixedCosts
from support.kernel_libraries import LIBRARIES, Installer
from support.paged import PagedSequences, random_qkv
from support.recurrent import Chunk, Layer

HEADS = Heads(4, 2, 16)
FLA = "flash-linear-attention"


@pytest.fixture
def installer(tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "_SCRATCH_BYTES", 100 * HEADS.kv * HEADS.cached * 2)
    yield Installer(tmp_path, monkeypatch)
    installed_libraries.cache_clear()


@pytest.fixture
def tuner(monkeypatch):
    """A tuner to which each way is faster than the one before. A long chunk has 16 tokens."""
    turns = count(1)
    fresh = Tuner(lambda launch: 0.5 ** next(turns), lambda: None)
    for name in ("bfloat16", "bfloat16-int8"):
        monkeypatch.setattr(backend(f"{CUDA}-{name}").gpu, "tuner", fresh)
        monkeypatch.setattr(backend(f"{CUDA}-{name}").gpu, "processors", 2)
    with fresh.trying(timing_s=float("inf")):
        yield fresh


class SizedSequences(PagedSequences):
    """Its steps have their sizes on the host, like those that run without a graph."""

    def _pages(self, spans, padding):
        sizes = [(len(span), span.stop) for span in spans]
        return replace(super()._pages(spans, padding), host_sizes=sizes)


def assert_attends(kernels, *steps, window=None, paged=SizedSequences):
    lengths = map(sum, zip(*steps, strict=True))
    rows = [random_qkv(length, HEADS, kernels.dtype) for length in lengths]
    ours = paged(kernels, HEADS, rows, window=window)
    reference = PagedSequences(backend("reference"), HEADS, rows, window=window)
    for counts in steps:
        assert_close(ours.feed(counts), reference.feed(counts))


@pytest.mark.parametrize(
    ("name", "cache"), [("FlashAttention 3", ""), ("FlashAttention 2", "-int8"), ("FlashInfer", "")]
)
def test_a_faster_library_takes_only_the_long_chunks(installer, tuner, name, cache):
    kernels = backend(f"{CUDA}-bfloat16{cache}")
    installer.install(name)
    assert_attends(kernels, [20])
    assert not tuner.findings.failures and installed_libraries()[name] == "1.0"
    installer.calls.clear()
    assert_attends(kernels, (3, 21, 2, 5), (1, 16, 15, 30))
    assert installer.calls == {name: 3}


def test_our_kernel_takes_what_a_library_cannot(installer, tuner):
    kernels = backend(f"{CUDA}-bfloat16")
    installer.install("FlashInfer")
    assert_attends(kernels, [20])
    installer.calls.clear()
    assert_attends(kernels, [101])  # It is longer than the scratch.
    assert_attends(kernels, [20], window=8)
    assert_attends(kernels, [20], paged=PagedSequences)
    assert_attends(CudaKernels(kernels.dtype, kernels.gpu, batch_invariant=True), [20])
    assert not installer.calls


def test_failing_libraries_are_named_and_never_used(installer, tuner, caplog):
    installer.install("FlashAttention 3", fault=None)
    installer.install("FlashAttention 2", fault=lambda result: result.roll(1, 1))
    installer.install("FlashInfer", fault=lambda result: result * torch.nan)
    assert_attends(backend(f"{CUDA}-bfloat16"), [20], [20])
    [failures] = tuner.findings.failures.values()
    assert list(failures) == list(LIBRARIES)[:3] and all(name in caplog.text for name in failures)
    assert "ModuleNotFoundError" in failures["FlashAttention 3"]
    assert installer.calls == {"FlashAttention 2": 1, "FlashInfer": 1}


@pytest.mark.parametrize("works", [True, False])
def test_the_delta_rule_is_cut_where_a_state_is_saved(installer, tuner, reference, works):
    installer.install(FLA, lambda result: result if works else (-result[0], result[1]))
    shape, outputs = Recurrence("delta", 1, 2, 8, 5, 4), []
    for kernels in (backend(f"{CUDA}-bfloat16"), reference):
        layer = Layer(kernels, shape, torch.bfloat16, tokens=80)
        layer.step(Chunk(range(2), saves={1: 0}))
        long = Chunk(range(2, 80), 0, {30: 2, 77: 0}, {78: 0, 79: 1})
        first = layer.step(Chunk(range(3)), long, Chunk(range(64), saves={63: 3}))
        resumed = [Chunk([8], 2), Chunk([8], 3), Chunk([8], 0, replays=(0, 1))]
        outputs.append([*first, *layer.step(*resumed)])
    for ours, expected in zip(*outputs, strict=True):
        assert_close(ours, expected)
    failed = [name for ways in tuner.findings.failures.values() for name in ways]
    # One call is the trial.
    assert (failed, installer.calls[FLA]) == (([], 5) if works else ([FLA], 1))


def test_a_hybrid_model_prefills_through_both_libraries(installer, tuner, tmp_path, monkeypatch):
    def prompt_logprobs(kernels):
        engine = make_engine(model, kernels, max_step_tokens=70, graphs={"enabled": False})
        installer.calls.clear()
        [output] = run(engine, make_request(range(10, 84), 1, prompt_logprobs=True, logprobs=0))
        return torch.tensor([each.logprob for each in output.prefill.logprobs])

    fields = {"model_type": "qwen3_5_text", "hidden_size": 32, "intermediate_size": 32}
    fields |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    fields |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    fields |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    model = save_tiny_model(tmp_path / "model", **HYBRID | fields)
    monkeypatch.setattr(assembly, "calibrate", lambda *_: FixedCosts())
    libraries_used = {"FlashInfer", FLA}
    for name in libraries_used:
        installer.install(name)

    def choose(operation, shape, ways, trial):
        return ways[next(iter(libraries_used & set(ways) or ways))]

    monkeypatch.setattr(tuner, "choose", choose)
    ours = prompt_logprobs(backend(f"{CUDA}-bfloat16"))
    assert set(installer.calls) == libraries_used
    torch.testing.assert_close(ours, prompt_logprobs(backend("reference")), atol=0.15, rtol=0)
