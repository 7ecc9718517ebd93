"""The bare engine, with default settings and drafts off, against the fastest of four peers.

A work is `prefill-TOKENS`, `decode-SEQUENCES`, or `long-TOKENS`, which times a prefill and then one
sequence's decoding. Each peer first tries all of its settings, on a prompt of at most 512 tokens.
"""

import argparse
import os
import sys
import time
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import PROMPT_TOKENS, plain_engine, random_prompt
from bench.common.limits import probe, share_of_limit
from bench.common.measure import Figure, interleave
from bench.common.peer_results import add_arguments, report
from bench.common.peers import WARM_UP, GgmlEngine, IkEngine, Rates, Shape, driven_engine
from bench.common.vllm_peer import add_vllm_arguments, vllm_environment
from support.engines import make_request

TRIAL_PROMPT = 512


def read_work(work, batch_prompt):
    """Return the work's shape, and the names of its rows by the field of `Rates` that they show."""
    kind, count = work.split("-")[0], int(work.split("-")[1])
    prefill = {"prefill": f"Prefill of {count:,}"}
    if kind == "prefill":
        return Shape(1, count, 0), prefill
    if kind == "long":
        return Shape(1, count, 16), prefill | {"decode": f"Decode after {count:,}"}
    shape = Shape(1, PROMPT_TOKENS, 32) if count == 1 else Shape(count, batch_prompt, 16)
    return shape, {"decode": f"Decode of {count}"}


def run_ours(engine, shape):
    """Most peers feed random tokens. Ours are nearly random too, or they would share experts."""
    sequences, prompt, tokens = shape
    requests = [
        make_request(random_prompt(engine, prompt), 1 + 8 * tokens, 100.0, seed=at)
        for at in range(sequences)
    ]
    start = time.perf_counter()
    for request in requests:
        engine.add(engine.prepare(request))
    while len(engine.step()) < sequences:
        pass
    prefilled = time.perf_counter()
    outputs = [output for _ in range(tokens) for output in engine.step()]
    decoding_s = time.perf_counter() - prefilled
    for request in requests:
        engine.cancel(request.id)
    while not engine.idle:
        engine.step()
    decoded = sum(len(delta.token_ids) for output in outputs for delta in output.deltas)
    return Rates(sequences * prompt / (prefilled - start), decoded / decoding_s)


def start_peers(args, stack, context):
    """Return {peer: {its settings: engine}}."""
    peers, gguf = {}, args.gguf or args.model
    if args.llama:
        peers["llama.cpp"] = GgmlEngine(args.llama, args.threads).variants(gguf)
    if args.ik:
        peers["ik_llama.cpp"] = IkEngine(args.ik, args.threads).variants(gguf)
    for model in args.openvino_model if args.openvino_python else ():
        settings = {"model": model, "threads": args.threads}
        engine = stack.enter_context(driven_engine(args.openvino_python, "openvino", settings))
        peers.setdefault("OpenVINO", {})[Path(model).name] = engine
    if args.vllm_python:
        settings = {"model": args.model, "max_model_len": context}
        engine = driven_engine(args.vllm_python, "vllm", settings, vllm_environment(args))
        peers["vLLM"] = {"default": stack.enter_context(engine)}
    return peers


def best_settings(variants, shape, fields, trial):
    """Return the fastest of a peer's settings for each of `fields`."""
    if len(variants) == 1:
        return dict.fromkeys(fields, next(iter(variants)))
    short = shape._replace(prompt=min(shape.prompt, TRIAL_PROMPT))
    rates = {name: trial(engine, short)._asdict() for name, engine in variants.items()}
    print(f"  {short}: {rates}", file=sys.stderr, flush=True)
    return {field: max(rates, key=lambda name: rates[name][field]) for field in fields}


def race(ours, peers, shape, fields, rounds, trial):
    """Yield each field, each side's `Figure` for it, and each peer's settings."""
    chosen = {peer: best_settings(each, shape, fields, trial) for peer, each in peers.items()}
    arms = {
        (peer, name): partial(peers[peer][name], shape)
        for peer, names in chosen.items()
        for name in names.values()
    }
    found = interleave({"prefixserve": partial(ours, shape)} | arms, rounds)
    for field in fields:
        settings = {peer: names[field] for peer, names in chosen.items()}
        sides = {"prefixserve": found["prefixserve"]} | {
            p: found[p, n] for p, n in settings.items()
        }
        figures = {
            side: Figure(tuple(getattr(rates, field) for rates in figure.samples))
            for side, figure in sides.items()
        }
        yield field, figures, settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="for prefixserve and vLLM")
    parser.add_argument("--work", nargs="+", default=["prefill-512", "decode-1", "decode-16"])
    parser.add_argument("--batch-prompt", type=int, default=PROMPT_TOKENS, help="tokens")
    parser.add_argument("--gguf", help="for llama.cpp and ik_llama.cpp, if the model is no GGUF")
    parser.add_argument("--llama", help="the folder of llama-bench and llama-batched-bench")
    parser.add_argument("--ik", help="the same for ik_llama.cpp")
    parser.add_argument("--openvino-python", help="the interpreter of OpenVINO's environment")
    parser.add_argument("--openvino-model", nargs="+", help="GGUF files, or its own exports")
    add_vllm_arguments(parser)
    add_arguments(parser)
    args = parser.parse_args()

    works = [read_work(work, args.batch_prompt) for work in args.work]
    context = max(shape.prompt for shape, _ in works) + 512
    engine = plain_engine(args.model, args.threads, max_context_tokens=context)
    ours, trial = partial(run_ours, engine), cache(lambda peer, shape: peer(shape))
    ours(WARM_UP)
    with probe(args.threads) as (limits, _), ExitStack() as stack:
        print(f"{len(os.sched_getaffinity(0))} cores, whose limits are {limits}")
        peers = start_peers(args, stack, context)
        for shape, rows in works:
            for field, figures, settings in race(ours, peers, shape, rows, args.rounds, trial):
                rate = figures["prefixserve"].median
                share = share_of_limit(limits, engine.runner.decoder, shape, field, rate)
                report(args, rows[field], figures, settings, share)


if __name__ == "__main__":
    main()
