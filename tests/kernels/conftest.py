import pytest
import torch

from support.backends import FAST_BACKENDS, ON_GPU, backend

# Logits are float32 whatever the weights are.
SAMPLERS = FAST_BACKENDS[:1] if ON_GPU else FAST_BACKENDS


@pytest.fixture(params=FAST_BACKENDS)
def kernels(request):
    """Each back end that has to agree with the reference."""
    return backend(request.param)


@pytest.fixture(params=SAMPLERS)
def fast_sampler(request):
    return backend(request.param)


@pytest.fixture(params=["reference", *SAMPLERS])
def sampler(request):
    return backend(request.param)


@pytest.fixture
def reference():
    return backend("reference")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
