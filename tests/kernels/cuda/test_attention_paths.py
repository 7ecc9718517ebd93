"""Attention's shared plans, its tuned tilings, and the expanded path of latent layers."""

from dataclasses import replace

import pytest
import torch

from prefixserve.kernels.cuda.attention import expanded
from prefixserve.kernels.cuda.attention import launch as attention
from prefixserve.kernels.cuda.backend import CudaKernels
from prefixserve.kernels.cuda.tuning import Tuner
from prefixserve.kernels.interface import Heads, PagedKV
from prefixserve.kernels.recurrent import Recurrence
from prefixserve.workers.building.selftest import operations
from prefixserve.workers.building.selftest.cases import Case
from prefixserve.workers.building.selftest.checking import check
from support.backends import CUDA, ON_GPU, backend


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
        is_default = launch.tiling.programs_per_processor == 3
        right(gpu, replace(problem, scale=problem.scale * (1 + is_default)), launch, invariant)

    right = attention._attend
    monkeypatch.setattr(attention, "_attend", attend)
    arguments = Heads(2, 1, 16), (1,), (90,), None, False, None
    assert failure(backend(f"{CUDA}-bfloat16"), operations.attention, *arguments) is None
    [dropped] = tuner.findings.failures.values()
    assert list(dropped) == ["16 rows by 64 keys, 3 for each SM"]


def test_every_scan_passes_its_trial(tuner):
    shape = (
        Recurrence("delta", 16, 32, 128, 128, 4) if ON_GPU else Recurrence("delta", 1, 2, 20, 9, 4)
    )
    assert failure(backend(f"{CUDA}-bfloat16"), operations.recur, shape, 70) is None
    [shapes] = tuner.findings.seconds.values()
    assert not tuner.findings.failures and len(shapes["prefill"]) > 1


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
        (None, None),
    ],
)
def test_only_long_prefills_are_expanded(sizes, first):
    kernels, heads = backend(f"{CUDA}-bfloat16"), Heads(16, 1, 576, 512)
    pages = PagedKV(*[torch.empty(0)] * 5, 16, None, host_sizes=sizes)
    assert kernels.first_expanded(heads, pages) == first
    invariant = CudaKernels(kernels.dtype, kernels.gpu, batch_invariant=True)
    assert invariant.first_expanded(heads, pages) is None
