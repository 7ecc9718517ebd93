import pytest
import torch

from support.backends import FAST_BACKENDS, backend


@pytest.fixture(params=FAST_BACKENDS)
def kernels(request):
    """Each back end that has to agree with the reference."""
    return backend(request.param)


@pytest.fixture
def reference():
    return backend("reference")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
