"""The machine's measured limits, and how much of them a model's work uses."""

import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

from prefixserve.kernels.cpu.build import SOURCES, compiler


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

    def share(self, config, tokens_per_s, tokens, sequences, context):
        """For `tokens` new tokens of each sequence, which see `context` positions on average."""
        width, layers = config.hidden_size, config.num_hidden_layers
        kv_width = width * config.num_key_value_heads // config.num_attention_heads
        body = layers * width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
        head = width * config.vocab_size
        flops = 2 * sequences * (tokens * (body + 2 * layers * width * context) + head)
        read = 2 * (body + head + sequences * context * layers * 2 * kv_width)
        floors = {"bandwidth": read / self.bytes_per_s, "arithmetic": flops / self.flops_per_s}
        limit = max(floors, key=floors.get)
        return f"{floors[limit] * tokens_per_s / (tokens * sequences):.0%} of {limit}"
