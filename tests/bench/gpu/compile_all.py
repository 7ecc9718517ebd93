"""Compiles the Triton kernels for every supported card, in more shapes than the tests can afford.

It needs no GPU. The exit status is 1 if a kernel would not fit, spills over 16 bytes, leaves the
tensor cores idle or does not load ahead, or if the invariant matmuls differ in their instructions.
"""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

import torch
import triton

from prefixserve.kernels.interface import Heads

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.emulator import emulated_kernels
from support.gpu_compilers import SHARED_KIB, faults, sum_order, triton_target
from support.gpu_launches import LLAMA_8B, launch_adapters, launch_attention, launch_matmul
from support.quantised import SHAPES

SPILL_BYTES = 16  # for each thread
HEADS = {
    "64": Heads(32, 8, 64),
    "128": LLAMA_8B,
    "256": Heads(16, 4, 256),
    "512": Heads(16, 2, 512),
    "latent": Heads(128, 1, 576, 512),
}


def matmuls(kernels, form):
    for rows in (1, 100, 512):
        launch_matmul(kernels, form, rows)


def attention(kernels, heads):
    for tokens, num_seqs in (1, 1), (512, 1):
        launch_attention(kernels, heads, tokens, num_seqs)


def cases():
    """Yield (name, cache type, whether invariant, a function that launches the kernels)."""
    yield "adapters", None, False, partial(launch_adapters, tokens=1)
    for invariant, mode in (False, ""), (True, ", invariant"):
        for name, heads in HEADS.items():
            for cache, kind in (None, ""), (torch.int8, ", int8"):
                launch = partial(attention, heads=heads)
                yield f"attention {name}{kind}{mode}", cache, invariant, launch
        # Only the invariant mode multiplies unquantised weights in Triton.
        forms = ["plain", *SHAPES] if invariant else SHAPES
        for form in forms:
            yield f"matmul {form}{mode}", None, invariant, partial(matmuls, form=form)


def check(architecture, cache, invariant, launch):
    """Compile one case, and return a description of each fault in it."""
    kernels = emulated_kernels(torch.bfloat16, cache, invariant, processors=132)
    kernels.gpu.capability = divmod(architecture, 10)
    with triton_target(kernels.gpu, architecture) as compiled:
        launch(kernels)
    found = [
        f"{kernel.name} (launch {compiled.index(kernel) + 1}) {fault}"
        for kernel in dict.fromkeys(compiled)
        for fault in faults(kernel, SPILL_BYTES)
    ]
    orders = {sum_order(kernel) for kernel in compiled if kernel.name == "multiply"}
    if invariant and len(orders) > 1:
        found.append(f"the tilings sum differently: {orders}")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", type=int, choices=SHARED_KIB, default=SHARED_KIB)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    arguments = parser.parse_args()
    failed = False
    print(f"Triton {triton.__version__}")
    for architecture in arguments.cards:
        for name, *case in cases():
            if re.search(arguments.only, name):
                found = check(architecture, *case)
                failed |= bool(found)
                print(f"sm_{architecture}, {name}: {'; '.join(found) or 'ok'}", flush=True)
    sys.exit(failed)
