import pytest
from hypothesis import settings

from support.checkpoints import save_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
