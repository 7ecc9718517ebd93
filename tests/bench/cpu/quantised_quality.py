"""Perplexity beside llama-perplexity's on the same GGUF file and tokens, and our peak memory."""

import argparse
import json
import math
import multiprocessing
import os
import re
import shlex
import statistics
import sys
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.llama_cpp import LlamaCpp
from bench.common.measure import print_table, save_json, spec_bench
from support.engines import make_engine, make_request, run

CONTEXT_TOKENS = 512


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def ours(path, threads, chunks):
    """In a new process. The engine's warm-up runs the largest step, and touches all of the KV."""
    import_module("transformers.activations")  # as any model's config does, with much of torch
    idle = memory("VmRSS")
    engine = make_engine(path, threads=threads, kv_cache_gb=0.125, max_context_tokens=640)
    capacity = engine.worker_info.capacity
    kv = capacity.blocks * engine.runner.decoder.block_bytes(capacity.block_size)
    peak, logprobs = memory("VmHWM") - idle - kv, []
    for chunk in chunks:
        (output,) = run(engine, make_request(chunk, 0, logprobs=0, prompt_logprobs=True))
        logprobs += [each.logprob for each in output.prefill.logprobs[1 - CONTEXT_TOKENS // 2 :]]
    return math.exp(-statistics.fmean(logprobs)), peak


def compare(args, path, text):
    peer = LlamaCpp(args.peer, args.threads)
    tokens = peer.tokens(path, text)
    chunks = [tokens[at * CONTEXT_TOKENS :][:CONTEXT_TOKENS] for at in range(args.chunks)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        perplexity, peak = pool.apply(ours, (path, args.threads, chunks))
    options = f"-m {shlex.quote(path)} -fa on -b {CONTEXT_TOKENS} --no-warmup --no-escape"
    return {
        "perplexity": perplexity,
        "peer's perplexity": peer.perplexity(options, text, CONTEXT_TOKENS, args.chunks),
        "chunks": args.chunks,
        "peak bytes": peak,
        "file bytes": Path(path).stat().st_size,
    }


def row(name, result):
    perplexity, theirs, _, peak, size = result.values()
    quality = f"{perplexity:.3f}", f"{theirs:.3f}", f"{perplexity / theirs - 1:+.2%}"
    return name, *quality, f"{size / 1e6:,.0f}", f"{peak / 1e6:,.0f}", f"{peak / size:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the folder of llama-perplexity and llama-tokenize")
    parser.add_argument("questions", help="a Spec-Bench file, whose news articles are the text")
    parser.add_argument("gguf", nargs="+", help="of models that start with no special token")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CONTEXT_TOKENS} tokens each")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="where to save them, beside those of other files")
    args = parser.parse_args()

    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    articles = [q for q in spec_bench(args.questions) if q["category"] == "summarization"]
    with NamedTemporaryFile("w", encoding="utf-8") as text:
        print(*(article["turns"][0] for article in articles), sep="\n", file=text, flush=True)
        for path in args.gguf:
            results[Path(path).stem] = compare(args, path, text.name)
            save_json(args.json, results)
    header = ["Model", "Perplexity", "llama.cpp's", "Change", "File, MB", "Peak, MB", "Ratio"]
    print_table(header, [row(*item) for item in results.items()])


if __name__ == "__main__":
    main()
