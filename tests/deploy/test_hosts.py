"""A server on three network namespaces, whose frames are delayed, lost and cut off."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.hosts import why_not_possible

SCRIPT = Path(__file__).parents[1] / "bench" / "faults" / "hosts.py"


@pytest.mark.ray
def test_streams_survive_a_partition_and_the_fleet_heals(tiny_model):
    if reason := why_not_possible():
        pytest.skip(f"network namespaces cannot be made: {reason}")
    subprocess.run([sys.executable, SCRIPT, "short", "--model", tiny_model], check=True)
