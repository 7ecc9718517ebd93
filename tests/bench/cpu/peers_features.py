"""Each feature beside vLLM, in texts a second: over HTTP, through `LLM`, or from a batch file.

Features that need no option share one start of each side. Every run's texts are new to the cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import count, groupby
from pathlib import Path

import prefixserve

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.features import ADAPTERS, FEATURES, WIDTH, fields_of, offline_rate
from bench.common.measure import interleave, seconds, spec_bench
from bench.common.peer_results import add_arguments, report
from bench.common.peers import driven, in_turn, post
from bench.common.vllm_peer import add_vllm_arguments, vllm_environment, vllm_server
from support.cluster import Server, script
from support.engines import REAL_MODEL

SIZES = {"small": 1, "large": 32}
PROMPT_CHARACTERS, CONTEXT_TOKENS, BATCH_LINES, RANK = 400, 1024, 128, 16
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def http_rate(server, model, feature, texts):
    route = "/v1/completions"
    bodies = [fields_of(feature) | {"model": model, "prompt": text} for text in texts]
    if feature == "adapters":
        bodies = [body | {"model": f"a{at % ADAPTERS}"} for at, body in enumerate(bodies)]
    if feature == "reranking":
        route, bodies = "/v1/rerank", [{"model": model, "query": texts[0][:60], "documents": texts}]
    with ThreadPoolExecutor(len(bodies)) as clients:
        taken = seconds(lambda: list(clients.map(partial(post, server.url, route), bodies)))
    return len(texts) / taken


@contextmanager
def over_http(args, adapters):
    """Give each side's function of a feature and texts."""
    flags = ["--max-model-len", "512"] if args.model == RERANKER else []
    if adapters:
        flags += ["--enable-lora", "--max-loras", str(ADAPTERS), "--max-lora-rank", str(RANK)]
        flags += ["--lora-modules", *(f"a{at}={path}" for at, path in enumerate(adapters))]
    own = [args.model, "workers=1", f"threads={args.threads}", *flags]
    with vllm_server(args, *flags) as theirs:
        peer = in_turn(theirs.process, partial(http_rate, theirs, args.model))
        with Server(arguments=own) as ours:
            rate = in_turn(ours.process, partial(http_rate, ours, args.model))
            yield {"prefixserve": rate, "vLLM": peer}


@contextmanager
def through_llm(args, adapters):
    settings = {"model": args.model}
    settings["max_model_len"] = 512 if args.model == RERANKER else CONTEXT_TOKENS
    if adapters:
        settings |= {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK}
    with (
        driven(args.vllm_python, "vllm_features", settings, vllm_environment(args)) as ask,
        prefixserve.LLM(**settings) as llm,
    ):
        yield {
            "prefixserve": partial(offline_rate, llm, prefixserve, adapters=adapters),
            "vLLM": lambda feature, texts: ask(feature=feature, texts=texts, adapters=adapters),
        }


def batch_rate(args, command, folder, texts):
    """The whole command, with its start."""
    lines, answers = Path(folder, "batch.jsonl"), Path(folder, "answers.jsonl")
    answers.unlink(missing_ok=True)
    with lines.open("w") as file:
        for index, text in enumerate(texts):
            body = {"model": args.model, "messages": [{"role": "user", "content": text}]}
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(line | {"body": body | fields_of("plain")}), file=file)
    command = [*command, "-i", lines, "-o", answers, "--max-model-len", str(CONTEXT_TOKENS)]
    env = os.environ | (vllm_environment(args) if command[0] == args.vllm_python else {})
    taken = seconds(lambda: subprocess.run(command, env=env, check=True, capture_output=True))
    rows = [json.loads(row) for row in answers.read_text().splitlines()]
    assert [row["response"]["status_code"] for row in rows] == [200] * len(texts)
    return len(texts) / taken


def race_batch_files(args, texts, folder):
    theirs = [args.vllm_python, "-m", "vllm.entrypoints.cli.main", "run-batch", "--model"]
    commands = {"prefixserve": [script("prefixserve"), "run-batch"], "vLLM": theirs}
    arms = {
        side: partial(batch_rate, args, [*command, args.model], folder, texts[:BATCH_LINES])
        for side, command in commands.items()
    }
    report(args, f"batch files, {BATCH_LINES} lines", interleave(arms, args.rounds))


def race(args, sides, feature, texts):
    def fresh(rate, chosen):
        runs = count()
        return lambda: rate(feature, [f"{feature} {len(chosen)}.{next(runs)} {t}" for t in chosen])

    for rate in sides.values():
        rate(feature, texts[-2:])
    for size, requests in SIZES.items():
        requests = max(1, requests // WIDTH) if "n" in FEATURES[feature] else requests
        arms = {side: fresh(rate, texts[:requests]) for side, rate in sides.items()}
        report(args, f"{feature}, {size}", interleave(arms, args.rounds))


def save_adapters(model, folder):
    from support.adapters import save_adapter  # PEFT is slow to import

    folders = [str(Path(folder, str(seed))) for seed in range(ADAPTERS)]
    for seed, each in enumerate(folders):
        save_adapter(each, model, seed, spread=0.01, r=RANK)
    return folders


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="a Spec-Bench file")
    parser.add_argument("way", choices=["http", "llm", "batch"])
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--features", nargs="+", choices=list(FEATURES), default=list(FEATURES))
    add_vllm_arguments(parser)
    add_arguments(parser)
    args = parser.parse_args()
    args.name = args.name or args.way

    questions = spec_bench(args.questions)
    texts = [question["turns"][0][:PROMPT_CHARACTERS] for question in questions]
    texts = [text for first in range(8) for text in texts[first::8]]  # mixes the categories
    with tempfile.TemporaryDirectory() as folder:
        if args.way == "batch":
            race_batch_files(args, texts, folder)
            return
        start = over_http if args.way == "http" else through_llm
        apart = {"adapters", "reranking"}
        for needs, features in groupby(args.features, lambda name: name in apart and name):
            served = copy(args)
            served.model = RERANKER if needs == "reranking" else args.model
            adapters = save_adapters(args.model, folder) if needs == "adapters" else []
            with start(served, adapters) as sides:
                for feature in features:
                    race(args, sides, feature, texts)


if __name__ == "__main__":
    main()
