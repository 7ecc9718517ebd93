"""Layouts that use every branch of the expansion. `bench/gpu/compile_all.py` builds them all."""

import pytest
import torch

from support.emulator import emulated_kernels
from support.gpu_compilers import faults, triton_target
from support.gpu_launches import launch_matmul


@pytest.mark.parametrize(
    ("form", "rows", "architecture"), [("q5_1", 1, 86), ("iq4_xs", 1, 90), ("nvfp4", 1, 120)]
)
def test_weights_are_loaded_ahead_and_expanded_without_spills(form, rows, architecture):
    kernels = emulated_kernels(torch.bfloat16)
    with triton_target(kernels.gpu, architecture) as compiled:
        launch_matmul(kernels, form, rows)
    assert compiled[0].name == "multiply" and not faults(compiled[0])
