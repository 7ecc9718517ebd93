"""The machine's measured limits, and how much of them a model's work uses."""

import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

from prefixserve.kernels.cpu.build import SOURCES, compiler
from prefixserve.kernels.cpu.quantised import PartedMatrix
from prefixserve.kernels.cpu.relocation import RelocatedMatrix
from prefixserve.kernels.experts import ExpertMlps
from prefixserve.kernels.linear import Matrix


@contextmanager
def probe(threads):
    """The limits at their best, and a function that measures the bandwidth of the moment."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/limits", Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++17", "-O2", "-pthread", "-I", SOURCES]
        subprocess.run([*compiler(), *flags, source, "-o", program], check=True)
        with subprocess.Popen([program, str(threads)], 0, stdin=PIPE, stdout=PIPE) as process:

            def bandwidth():
                process.stdin.write(b"\n")
                return float(process.stdout.readline())

            yield Limits(*map(float, process.stdout.readline().split())), bandwidth


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flops_per_s: float

    @classmethod
    def measure(cls, threads):
        with probe(threads) as (limits, _):
            return limits

    def __str__(self):
        return f"{self.bytes_per_s / 1e9:.0f} GB/s and {self.flops_per_s / 1e9:.0f} float32 GFLOP/s"

    def flops_in(self, dtype):
        """A dot product's lane takes two bfloat16s or four int8s in the time of one float."""
        return self.flops_per_s * {"float32": 1, "bfloat16": 2, "int8": 4}[dtype]


def matrices_of_a_token(decoder):
    """Yield the matrices that the layers multiply one token by."""
    for module in (module for layer in decoder.layers for module in layer.modules()):
        for held in vars(module).values():
            if isinstance(held, Matrix):
                yield held
            elif isinstance(held, ExpertMlps):
                yield from [
                    held.up.matrices[0],
                    held.down.matrices[0],
                ] * module.router.routing.chosen


def packed_bytes(matrix):
    return (matrix.shared if isinstance(matrix, RelocatedMatrix) else matrix.data).nbytes


def share_of_limit(limits, decoder, shape, phase, tokens_per_s):
    """Return the time that the slower of arithmetic and memory needs, over the time taken."""
    sequences, prompt, decoded = shape
    tokens, context = (prompt, prompt / 2) if phase == "prefill" else (1, prompt + decoded / 2)
    products = str(decoder.kernels.matmul_dtype).removeprefix("torch.")
    body, head = list(matrices_of_a_token(decoder)), decoder.embeddings.output

    def matmul_s(matrix):
        dtype = "int8" if isinstance(matrix, PartedMatrix) else products
        return 2 * matrix.outputs * matrix.inputs / limits.flops_in(dtype)

    sublayers = [branch.sublayer for layer in decoder.layers for branch in layer.branches]
    widths = sum(each.heads.queries * each.heads.size for each in sublayers if each.cache)
    token_s = sum(map(matmul_s, body)) + 4 * widths * context / limits.flops_in(products)
    read = sum(map(packed_bytes, (*body, head)))
    read += sequences * context * decoder.block_bytes(1)
    floors = {"arithmetic": sequences * (tokens * token_s + matmul_s(head))}
    floors["bandwidth"] = read / limits.bytes_per_s
    limit = max(floors, key=floors.get)
    return f"{floors[limit] * tokens_per_s / (tokens * sequences):.0%} of {limit}"
