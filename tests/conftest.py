import os

import pytest
from hypothesis import settings

from support.checkpoints import save_tiny_model
from support.hub import hub  # noqa: F401

if not os.environ.get("PREFIXSERVE_TEST_GPU"):  # those tests need neither Ray nor a client
    from support.cluster import cluster  # noqa: F401

# Tests of the start cache give it a folder of their own. No other test may fill the user's.
os.environ["PREFIXSERVE_START_CACHE_GB"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("ray")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def two_models(tmp_path_factory):
    """The folders of two tiny models that differ only in their weights, as training steps do."""
    return [save_tiny_model(tmp_path_factory.mktemp("step"), seed=seed) for seed in (1, 2)]


@pytest.fixture(scope="module")
def no_calibration():
    """The module's engines start with fixed step costs, which saves timing their steps."""
    from support.fake_runner import FixedCosts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prefixserve.workers.building.assembly.calibrate", lambda *_: FixedCosts())
        yield


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    """The same of an Idefics3."""
    from support.images import save_tiny_vision_model

    return save_tiny_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def adapter_folder(tmp_path_factory):
    """Where the shared cluster's `tiny` may load adapters from."""
    return tmp_path_factory.mktemp("loadable")
