"""Lets a kernel start while the one before it still runs (programmatic dependent launch).

Decoding is a chain of short kernels, and starting each takes about as long as a norm does. From
compute capability 9.0, a kernel that calls `await_inputs` is started early and waits there. Every
thread must make that call before it returns or touches memory. `csrc/block.cuh` has the same
function for RawKernels.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait until earlier kernels have ended, and then let the next one start.

    `Gpu.launch_triton` sets a kernel's parameter `OVERLAP`, whose default must be False.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Ask for these cache lines to be brought into L2. It may come before `await_inputs`."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
