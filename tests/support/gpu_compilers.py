"""Compiles the CUDA back end's kernels for a named architecture, with no driver."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from cupy._core.core import assemble_cupy_compiler_options
from cupy.cuda import nvrtc
from triton.backends.compiler import GPUTarget

ARCHITECTURES = [80, 90, 100]  # the others take the instructions of sm_80
# The most that one block may have, in KiB.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_CORES = dict.fromkeys(SHARED_KIB, "mma.sync") | {90: "wgmma.mma_async", 100: "tcgen05.mma"}


def assembled(source, architecture):
    """Compile with CuPy's options. Return the machine code, and what ptxas says of each kernel."""
    added = ("-ftz=true", f"-arch=sm_{architecture}", "--device-as-default-execution-space")
    options = assemble_cupy_compiler_options((*added, "--ptxas-options=-v", "--no-cache"))
    program = nvrtc.createProgram(source, "program.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)  # CuPy drops a last byte.


def main_loop(cubin):
    """The machine instructions of the longest loop that uses the tensor cores."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file.name], text=True)
    loops = re.findall(r"^(\.L_x_\d+):\n(?=(.*BRA `\(\1\) ;))", text, re.M | re.S)
    bodies = [re.findall(r"/\*[0-9a-f]{4}\*/ +(.*) ;", body) for _, body in loops if "MMA" in body]
    return max(bodies, key=len)


def raw_spills(source, architecture):
    """The kernels of a program that keep anything on a stack."""
    _, report = assembled(source, architecture)
    frames = re.findall(r"properties for (\w+)\n\D*(\d+) bytes stack frame", report)
    assert len(frames) == source.count("__global__")
    return [name for name, size in frames if int(size)]


@contextmanager
def triton_target(gpu, architecture, only=""):
    """Make `gpu` compile its Triton launches in place of running them. Yields what it compiles.

    It skips kernels whose names do not begin with `only`.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # the key of Triton's caches
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    compiled = []

    def compile_only(kernel, grid, *values, **fixed):
        if kernel.__name__.startswith(only):
            compiled.append(kernel.run(*values, grid=grid, warmup=True, **fixed))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(gpu, "launch_triton", compile_only),
        mock.patch.object(gpu, "warp_groups", architecture // 10 in (9, 10)),
    ):
        yield compiled


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def product_loops(kernel):
    """The body of each innermost loop that multiplies tiles, in Triton's last IR."""
    loops = re.findall(
        r"^( +)[^\n]*scf\.for [^\n]*\n(?=(.*?)^\1})", kernel.asm["ttgir"], re.M | re.S
    )
    products = re.compile(r"tt\.dot |warp_group_dot |tc_gen5_mma ")
    return [body for _, body in loops if products.search(body) and "scf.for" not in body]


def loads_ahead(kernel):
    """Whether loads of later tiles stay in flight while each such loop multiplies.

    Triton also emits `cp.async` for a loop that waits for all of its loads before every product.
    """
    loops = product_loops(kernel)
    for body in loops:
        in_flight = re.findall(r"ttg\.async_wait .*num = (\d+)", body)
        if not in_flight or "0" in in_flight or re.search(r"tt\.load .*: tensor<\d+x\d+x", body):
            return False
    return bool(loops)


def faults(kernel, spill_bytes=0):
    """What keeps a compiled kernel from running, or from running fast."""
    architecture, shared = kernel.metadata.target.arch, kernel.metadata.shared
    checks = {
        f"takes {shared} bytes of shared memory": shared > SHARED_KIB[architecture] << 10,
        f"spills {(spilled := spilled_bytes(kernel))} bytes": spilled > spill_bytes,
    }
    if product_loops(kernel):
        checks["leaves the tensor cores idle"] = "mma" not in kernel.asm["ptx"]
        # With two stages, these kernels trade loading ahead for shared memory.
        waits = kernel.name in ("attend_pages", "scan_chunks") and kernel.metadata.num_stages == 2
        checks["does not load ahead"] = not waits and not loads_ahead(kernel)
    return [fault for fault, found in checks.items() if found]


def sum_order(kernel):
    """What orders a product's sum: the kind of instruction, and the inputs that a thread holds."""
    instructions = set(re.findall(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", kernel.asm["ptx"]))
    widths = set(re.findall(r"kWidth = \d+", kernel.asm["ttgir"]))
    return (*sorted(instructions), *sorted(widths))
