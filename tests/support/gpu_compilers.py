"""Compiles the CUDA back end's kernels for a named architecture, with no driver."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from cupy._core.core import assemble_cupy_compiler_options
from cupy.cuda import nvrtc
from triton.backends.compiler import GPUTarget

ARCHITECTURES = [80, 90, 100]


def assembler_report(source, architecture):
    """Compile with the options that CuPy uses, and return what ptxas says of each kernel."""
    added = ("-ftz=true", f"-arch=sm_{architecture}", "--device-as-default-execution-space")
    options = assemble_cupy_compiler_options((*added, "--ptxas-options=-v", "--no-cache"))
    program = nvrtc.createProgram(source, "program.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    assert nvrtc.getCUBIN(program)
    return nvrtc.getProgramLog(program)


@contextmanager
def triton_target(gpu, architecture):
    """Make `gpu` compile its Triton launches in place of running them. Yields what it compiles."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # the key of Triton's caches
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    compiled = []

    def compile_only(kernel, grid, *values, **fixed):
        compiled.append(kernel.run(*values, grid=grid, warmup=True, **fixed))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(gpu, "launch_triton", compile_only),
    ):
        yield compiled
