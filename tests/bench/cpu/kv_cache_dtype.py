"""An int8 KV cache beside the usual one: tokens held, perplexity, and decoding at long context."""

import argparse
import math
import os
import statistics
import sys
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import DECODE_TOKENS, plain_engine
from bench.common.measure import interleave, print_table, seconds, spec_bench
from support.engines import REAL_MODEL, make_request, run

CONTEXT_TOKENS = 4096


def perplexity(engine, texts):
    outputs = run(engine, *(make_request(t, 0, logprobs=0, prompt_logprobs=True) for t in texts))
    return math.exp(-statistics.fmean(e.logprob for o in outputs for e in o.prefill.logprobs))


def decode_rate(engine, prompt):
    request = make_request(prompt, 2 * DECODE_TOKENS)
    engine.add(engine.prepare(request))
    while not engine.step():
        pass
    taken = seconds(lambda: [engine.step() for _ in range(DECODE_TOKENS)])
    engine.cancel(request.id)
    return DECODE_TOKENS / taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="a Spec-Bench file, whose news articles are the text")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--texts", type=int, default=2, help=f"of {CONTEXT_TOKENS} tokens each")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    articles = [q for q in spec_bench(args.questions) if q["category"] == "summarization"]
    encode = AutoTokenizer.from_pretrained(args.model).encode
    tokens = [token for article in articles for token in encode(article["turns"][0])]
    texts = [tokens[i * CONTEXT_TOKENS :][:CONTEXT_TOKENS] for i in range(args.texts)]
    threads = len(os.sched_getaffinity(0))
    engines = {t: plain_engine(args.model, threads, kv_cache_dtype=t) for t in ("auto", "int8")}

    scores = {name: perplexity(engine, texts) for name, engine in engines.items()}
    arms = {name: partial(decode_rate, engine, texts[0]) for name, engine in engines.items()}
    rates, rows = interleave(arms, args.rounds, warm_up=True), []
    for name, engine in engines.items():
        held = engine.worker_info.capacity.blocks * engine.worker_info.capacity.block_size
        rows.append((name, f"{held:,}", f"{scores[name]:.3f}", rates[name]))
    print_table(["kv_cache_dtype", "Tokens in 2 GiB", "Perplexity", "Decode, tokens/s"], rows)
    print(f"Perplexity {scores['int8'] / scores['auto'] - 1:+.2%}")
    print(f"Decoding {rates['int8'] / rates['auto']} times as fast")


if __name__ == "__main__":
    main()
