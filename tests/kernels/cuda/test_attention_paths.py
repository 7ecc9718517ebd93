"""Attention's shared plans, its tuned tilings, and the expanded path of latent layers."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from prefixserve.kernels.accuracy import TOLERANCES, relative_error
from prefixserve.kernels.cuda.attention import expanded
from prefixserve.kernels.cuda.attention import launch as attention
from prefixserve.kernels.cuda.backend import CudaKernels
from prefixserve.kernels.cuda.recurrent.problem import Problem as RecurrentProblem
from prefixserve.kernels.cuda.tuning import Tuner
from prefixserve.kernels.interface import Heads, PagedKV
from prefixserve.kernels.recurrent import Recurrence
from prefixserve.workers.building import assembly
from prefixserve.workers.building.selftest import operations
from prefixserve.workers.building.selftest.cases import Case
from prefixserve.workers.building.selftest.checking import check
from support.backends import CUDA, ON_GPU, backend
from support.checkpoints import save_tiny_model
from support.engines import make_engine, make_request, run
from support.fake_runner import FixedCosts

LATENT_MODEL = {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 2}
LATENT_MODEL |= {"hidden_size": 32, "intermediate_size": 32, "q_lora_rank": 16}
LATENT_MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 32}
LATENT_MODEL |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16, "head_dim": 16}


def failure(kernels, operation, *arguments):
    """Return why an operation of the self-test differs from the reference, if it does."""
    case = Case("paged_attention", "", lambda make: operation(make, *arguments))
    return check(kernels, case).failure


@pytest.fixture
def tuner(monkeypatch):
    """A new tuner for the bfloat16 back ends, which is trying ways."""
    fresh = Tuner(lambda launch: 1.0, lambda: None)
    for name in ("bfloat16", "bfloat16-int8"):
        monkeypatch.setattr(backend(f"{CUDA}-{name}").gpu, "tuner", fresh)
    with fresh.trying(timing_s=float("inf")):
        yield fresh


@pytest.mark.parametrize(
    ("cache", "heads", "sinks", "soft_cap"),
    [
        ("", Heads(4, 2, 128 if ON_GPU else 16), True, 3.0),
        ("-int8", Heads(2, 1, 16), False, None),
        ("-int8", Heads(2, 1, 48, latent=32), False, None),
    ],
    ids=["sinks, soft cap", "int8", "latent, int8"],
)
def test_every_tiling_passes_its_trial(tuner, cache, heads, sinks, soft_cap):
    kernels = backend(f"{CUDA}-bfloat16{cache}")
    arguments = heads, (1, 40), (200, 140), None, sinks, soft_cap
    assert failure(kernels, operations.attention, *arguments) is None
    assert not tuner.findings.failures
    timed = [ways for shapes in tuner.findings.seconds.values() for ways in shapes.values()]
    assert len(timed) == 2 and all(len(ways) > 1 for ways in timed)


def test_a_tiling_that_computes_wrongly_is_replaced(tuner, monkeypatch):
    def attend(gpu, problem, launch, invariant):
        is_default = launch.tiling.stages == 2
        right(gpu, replace(problem, scale=problem.scale * (1 + is_default)), launch, invariant)

    right = attention._attend
    monkeypatch.setattr(attention, "_attend", attend)
    arguments = Heads(2, 1, 16), (1,), (90,), None, False, None
    assert failure(backend(f"{CUDA}-bfloat16"), operations.attention, *arguments) is None
    [dropped] = tuner.findings.failures.values()
    assert list(dropped) == ["16 rows by 64 keys, 2 stages"]


def test_every_scan_passes_its_trial(tuner):
    shape = (
        Recurrence("delta", 16, 32, 128, 128, 4) if ON_GPU else Recurrence("delta", 1, 2, 20, 9, 4)
    )
    assert failure(backend(f"{CUDA}-bfloat16"), operations.recur, shape, 70) is None
    [shapes] = tuner.findings.seconds.values()
    assert not tuner.findings.failures and len(shapes["prefill"]) > 1


def test_a_mamba2_scan_by_chunks_is_right_where_a_whole_row_cancels():
    """Token 288's output is a twentieth of its neighbours'. A query in bfloat16 gets it wrong."""
    kernels, shape = backend(f"{CUDA}-bfloat16"), Recurrence("mamba2", 1, 4, 128, 64, 4)
    expected = RecurrentProblem.seeded(shape, 592, torch.float32, torch.device("cpu"))
    backend("reference").recur(**vars(expected))
    sizes = expected.out.norm(dim=1)
    assert sizes[288] < sizes[287] / 10
    problem = RecurrentProblem.seeded(shape, 592, kernels.dtype, kernels.device)
    kernels.recur(**vars(problem))
    assert relative_error(problem.out.cpu(), expected.out) < TOLERANCES[kernels.dtype] / 2


@pytest.mark.parametrize("name", ["float16", "bfloat16-int8"])
def test_expanded_attention_carries_its_softmax_through_rounds_of_keys(monkeypatch, name):
    monkeypatch.setattr(expanded, "_MOST_KEYS", 64)
    heads, *sizes = (Heads(16, 1, 576, 512), 128, 128) if ON_GPU else (Heads(3, 1, 56, 40), 24, 20)
    # The longest chunk's first tile ends a round before its second.
    arguments = heads, (3, 150, 64), (130, 200, 64), *sizes
    assert failure(backend(f"{CUDA}-{name}"), operations.expanded_attention, *arguments) is None


@pytest.mark.parametrize(
    ("sizes", "first"),
    [
        ([(1, 900), (1, 50_000), (4000, 4000)], 2),
        ([(2000, 9000), (2000, 2000), (90, 90)], 0),  # The short prompt costs little.
        ([(600, 2000), (2, 150_000)], None),  # Expanding the long context would cost more.
        ([(64, 64)] * 60, None),
        ([(513, 513)], 0),  # like the step by which a worker measures its memory
        (None, None),
    ],
)
def test_only_long_prefills_are_expanded(sizes, first):
    kernels, heads = backend(f"{CUDA}-bfloat16"), Heads(16, 1, 576, 512)
    pages = PagedKV(*[torch.empty(0)] * 5, 16, None, host_sizes=sizes)
    assert kernels.first_expanded(heads, pages) == first
    invariant = CudaKernels(kernels.dtype, kernels.gpu, batch_invariant=True)
    assert invariant.first_expanded(heads, pages) is None


def test_a_latent_model_expands_its_prefill_and_plans_once_a_step(tmp_path, monkeypatch):
    def counted(kernel, *arguments, **fixed):
        launches[kernel.__name__] += 1
        launch(kernel, *arguments, **fixed)

    def prompt_logprobs(kernels):
        engine = make_engine(model, kernels, max_step_tokens=40, graphs={"enabled": False})
        launches.clear()
        # The first request decodes beside the second's later chunks.
        scored = make_request(range(10, 80), 1, prompt_logprobs=True, logprobs=0)
        _, output = run(engine, make_request(range(5, 8), 3), scored)
        return torch.tensor([each.logprob for each in output.prefill.logprobs])

    model = save_tiny_model(tmp_path, **LATENT_MODEL)
    kernels, launches = backend(f"{CUDA}-float16"), Counter()
    launch = kernels.gpu.launch_triton
    monkeypatch.setattr(kernels.gpu, "launch_triton", counted)
    monkeypatch.setattr(assembly, "calibrate", lambda *_: FixedCosts())
    monkeypatch.setattr(expanded, "_SEQUENCE_COST", 10)
    monkeypatch.setattr(expanded, "_KEY_COST", 4)
    ours = prompt_logprobs(kernels)
    assert launches["attend_expanded"] >= 4 and len(ours) == 69
    assert launches["attend_pages"] == 2 * launches["plan_pieces"] > 0
    torch.testing.assert_close(ours, prompt_logprobs(backend("reference")), atol=0.03, rtol=0)
