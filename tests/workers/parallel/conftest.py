from contextlib import closing

import pytest

from prefixserve.workers.parallel.group import Leader
from support.ranks import ForkingLauncher


@pytest.fixture(scope="module")
def two():
    with closing(Leader(2, ForkingLauncher())) as leader:
        yield leader


@pytest.fixture(scope="module")
def four():
    with closing(Leader(4, ForkingLauncher())) as leader:
        yield leader
