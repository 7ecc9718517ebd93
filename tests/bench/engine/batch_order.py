"""A batch job in its own order against the file's, and its memory as the file grows.

python tests/bench/engine/batch_order.py SPEC_BENCH
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil

from prefixserve.configs.api import ApiSettings
from prefixserve.configs.settings import ModelSettings
from prefixserve.deploy.batch.job import run_job
from prefixserve.deploy.batch.lines import BatchRequest
from prefixserve.deploy.llm.generating import LocalModel
from prefixserve.router.api.app import create_local_app
from prefixserve.workers.building.footprint import Footprint
from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table

ASKED = (
    "is its subject",
    "happened first",
    "happened last",
    "people are named",
    "places are named",
)
ASKED += ("numbers are given", "would be a good title", "is left unsaid")


def write(file, bodies):
    with file.open("w") as lines:
        for number, body in enumerate(bodies):
            call = {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
            print(json.dumps(call), file=lines)


def client_of(transport, _):
    return httpx.AsyncClient(transport=transport, base_url="http://localhost", timeout=None)


def orders(args, folder):
    settings = ModelSettings(model=args.model)
    checkpoint = Checkpoint.of(settings)
    texts = [json.loads(line)["turns"][0] for line in args.questions.open()]
    long = [ids for ids in checkpoint.tokenizer(texts).input_ids if len(ids) >= args.tokens]
    documents = [checkpoint.tokenizer.decode(ids[: args.tokens]) for ids in long[: args.documents]]
    prompts = [f"{text}\n\nWhat {asked}?" for text in documents for asked in ASKED]
    random.Random(0).shuffle(prompts)
    token_bytes = Footprint.of(checkpoint, describe(checkpoint), settings).token_bytes
    cache_gb = len(documents) * args.tokens * token_bytes / 4 / 2**30
    settings, runs = settings.model_copy(update={"kv_cache_gb": cache_gb}), count()
    with closing(LocalModel(settings, seed=None)) as model:
        transport = httpx.ASGITransport(create_local_app(ApiSettings(), model.front))

        def job(prefix_key):
            source, target = (folder / f"{next(runs)}.jsonl" for _ in range(2))
            fields = {"max_tokens": 8, "temperature": 0, "cache_salt": source.name}
            write(
                source, ({"messages": [{"role": "user", "content": p}]} | fields for p in prompts)
            )
            began = time.monotonic()
            with patch.object(BatchRequest, "prefix_key", prefix_key):
                assert not run_job(source, target, partial(client_of, transport), 64).errors
            return time.monotonic() - began

        arms = {"ours": partial(job, BatchRequest.prefix_key), "file": partial(job, lambda _: b"")}
        seconds = interleave(arms, args.rounds)
    row = [len(prompts), seconds["file"], seconds["ours"], seconds["file"] / seconds["ours"]]
    print_table(["Questions", "In the file's order, s", "In the job's, s", "Ratio"], [row])


def memory(folder):
    """Against a stand-in server, so that only the job's own memory shows."""
    process, peak, calls = psutil.Process(), 0, count()

    async def answer(_):
        nonlocal peak
        await asyncio.sleep(0)
        peak = peak if next(calls) % 100 else max(peak, process.memory_info().rss)
        return httpx.Response(200, json={"choices": []})

    for lines in (10_000, 100_000):
        source, target, before = folder / f"in{lines}", folder / f"out{lines}", peak
        write(source, ({"messages": [f"{n % 97} " * 300, n]} for n in range(lines)))
        run_job(source, target, partial(client_of, httpx.MockTransport(answer)), 64)
        print(f"{lines:,} lines: {peak / 2**20:.0f} MiB, {(peak - before) / 2**20:+.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, nargs="?", help="Without it, only the memory.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--documents", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        orders(args, Path(folder)) if args.questions else memory(Path(folder))
