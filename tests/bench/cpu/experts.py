"""A mixture of experts against llama.cpp at 16 bits, drafts off, with the peer at its best.

The peer's benchmarks feed random tokens. Ours are sampled at a high temperature, because sequences
that repeat one another would share experts, and so read fewer weights.
"""

import argparse
import re
import sys
from functools import partial
from itertools import cycle
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import decode_rate, plain_engine, prefill_rate
from bench.common.llama_cpp import (
    FLASH_ATTENTION,
    KV_LAYOUTS,
    LlamaCpp,
    add_arguments,
    best_options,
    model_files,
)
from bench.common.measure import interleave, print_table

WORKS = ["decode-1", "decode-16", "prefill-512"]
PRODUCTS = ["float32", "bfloat16"]
HEADER = ["Tokens/s", "Our matmuls", "prefixserve", "llama.cpp", "Ratio", "Its best"]
DECODING = {"prompt": 32, "tokens": 32}


def rates(work, peer):
    """Return our rate for an engine, the peer's for its options, and the options to search."""
    kind, count = work.split("-")[0], int(work.split("-")[1])
    if kind == "prefill":
        return partial(prefill_rate, length=count), partial(peer.prefill_rate, length=count), []
    ours = partial(decode_rate, sequences=count, temperature=100.0, **DECODING)
    theirs = partial(peer.decode_rate, sequences=count, **DECODING)
    return ours, theirs, [KV_LAYOUTS] if count > 1 else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the folder of llama-bench and llama-batched-bench")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--products", nargs="+", choices=PRODUCTS, default=PRODUCTS[:1])
    parser.add_argument("--peer-options", nargs="+", help="for each work, in place of the search")
    add_arguments(parser)
    parser.set_defaults(model="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()
    if not (args.gguf or args.peer_options):
        parser.error("--gguf is required")

    peer = LlamaCpp(args.peer, args.threads)
    rows = []
    engine = partial(plain_engine, args.model, args.threads, max_context_tokens=4096)
    engines = {products: engine(cpu_products=products) for products in args.products}
    for work, given in zip(args.work, cycle(args.peer_options or [None])):
        ours, theirs, choices = rates(work, peer)
        choices = [model_files(args.gguf), FLASH_ATTENTION, *choices]
        options = given or best_options(theirs, choices)
        arms = {products: partial(ours, engine) for products, engine in engines.items()}
        found = interleave({"peer": partial(theirs, options)} | arms, args.rounds)
        for products in engines:
            ratio = found[products] / found["peer"]
            figures = found[products], found["peer"], ratio
            rows.append([work, products, *figures, re.sub(r"\S*/", "", options)])
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
