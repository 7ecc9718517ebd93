"""The bare engine, drafts off, against llama.cpp's own benchmarks at their best settings."""

import argparse
import sys
from functools import partial
from pathlib import Path

from transformers import AutoConfig

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import (
    DECODE_TOKENS,
    PROMPT_TOKENS,
    decode_rate,
    plain_engine,
    prefill_rate,
)
from bench.common.limits import Limits
from bench.common.llama_cpp import (
    FLASH_ATTENTION,
    KV_LAYOUTS,
    LlamaCpp,
    add_arguments,
    best_options,
    model_files,
)
from bench.common.measure import interleave, print_table

ROUNDED = ", our bfloat16 matmuls"


def _type_of(file):
    return Path(file).stem.rpartition("-")[2].upper()


class Comparison:
    """Times our engine and llama.cpp in turn. `decode` and `prefill` yield the table's rows."""

    def __init__(self, args):
        self.rounds = args.rounds
        self.peer = LlamaCpp(args.peer, args.threads)
        self.choices = [model_files(args.gguf), FLASH_ATTENTION]
        self.limits = Limits.measure(args.threads)
        self.share = partial(self.limits.share, AutoConfig.from_pretrained(args.model))
        self.engine = plain_engine(args.model, args.threads, cpu_products="float32")
        rounding = plain_engine(args.model, args.threads, cpu_products="bfloat16")
        self.rounding = rounding if rounding.runner.decoder.kernels.rounds_inputs else None

    def decode(self, sequences):
        def peer(options):
            return self.peer.decode_rate(options, sequences, PROMPT_TOKENS, DECODE_TOKENS)

        choices = [*self.choices, KV_LAYOUTS] if sequences > 1 else self.choices
        options = best_options(peer, choices)
        ours = partial(decode_rate, sequences=sequences)
        arms = {"peer": partial(peer, options)}
        if sequences > 1:
            arms["sampled"] = partial(ours, self.engine, temperature=1.0, top_p=0.95)
        rates = self.race(ours, arms)
        shape = (1, sequences, PROMPT_TOKENS + DECODE_TOKENS / 2)
        yield self.row(f"Decode, batch of {sequences}", rates, "ours", "peer", shape)
        if sequences > 1:
            yield self.row("The same sampled, against our greedy", rates, "sampled", "ours", shape)
        if self.rounding:
            yield self.row(f"Decode, batch of {sequences}{ROUNDED}", rates, ROUNDED, "peer")

    def prefill(self):
        choices = [*self.choices, ["-ub 512", "-ub 1024"]]
        best = best_options(partial(self.peer.prefill_rate, length=1024), choices)
        # With a BF16 file the peer rounds activations to 16 bits too, which some CPUs multiply
        # twice as fast. So each file gets a row.
        files = self.choices[0]
        settings = best.removeprefix(next(file for file in files if best.startswith(f"{file} ")))
        each_file = {f", peer in {_type_of(file)}": file + settings for file in files}
        for length, peers in ((512, each_file), (4096, {"": best})):
            arms = {name: partial(self.peer.prefill_rate, o, length) for name, o in peers.items()}
            rates = self.race(partial(prefill_rate, length=length), arms)
            work = f"Prefill, {length:,} tokens"
            for name in peers:
                yield self.row(work + name, rates, "ours", name, (length, 1, length / 2))
            if self.rounding:
                fastest = max(peers, key=lambda name: rates[name].median)
                yield self.row(work + ROUNDED, rates, ROUNDED, fastest)

    def race(self, rate, others):
        """Measure `rate` on each of our engines, in turn with the `others`."""
        engines = {"ours": self.engine, ROUNDED: self.rounding}
        ours = {name: partial(rate, engine) for name, engine in engines.items() if engine}
        return interleave(others | ours, self.rounds)

    def row(self, work, rates, ours, theirs, shape=None):
        ratio = rates[ours] / rates[theirs]
        share = self.share(rates[ours].median, *shape) if shape else ""
        return [work, rates[ours], rates[theirs], ratio, share]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the folder of llama-bench and llama-batched-bench")
    add_arguments(parser)
    args = parser.parse_args()
    if not args.gguf:
        parser.error("--gguf is required")

    versus = Comparison(args)
    rows = [*versus.decode(1), *versus.decode(16), *versus.prefill()]
    print(f"{args.model}, {args.threads} threads; the machine's limits are {versus.limits}\n")
    print_table(["Tokens/s", "prefixserve", "llama.cpp", "Ratio", "Of the limit"], rows)


if __name__ == "__main__":
    main()
