"""Throughput of a batch that mixes four adapters, against the same batch on the base model."""

import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, seconds
from support.adapters import save_adapter
from support.engines import REAL_MODEL, make_engine, make_request, run

ADAPTERS, RANK, PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 4, 16, 64, 64, 5
BATCHES = (4, 16, 32)


def tokens_per_s(engine, batch, adapters):
    rng, salt = random.Random(batch), os.urandom(8).hex()
    prompts = [rng.choices(range(100, 10_000), k=PROMPT_TOKENS) for _ in range(batch)]
    requests = [
        make_request(prompt, NEW_TOKENS, adapter=adapters[at % len(adapters)], salt=salt)
        for at, prompt in enumerate(prompts)
    ]
    return batch * NEW_TOKENS / seconds(lambda: run(engine, *requests))


def main(folder):
    adapters = [
        save_adapter(Path(folder, str(seed)), REAL_MODEL, seed, spread=0.01, r=RANK)
        for seed in range(ADAPTERS)
    ]
    settings = {"lora": {"folder": folder}, "speculation": {"drafter": "none"}}
    engine = make_engine(
        REAL_MODEL, threads=len(os.sched_getaffinity(0)), kv_cache_gb=1, **settings
    )
    rows = []
    for batch in BATCHES:
        arms = {"base": [None], "mixed": adapters}
        arms = {name: partial(tokens_per_s, engine, batch, arm) for name, arm in arms.items()}
        rates = interleave(arms, ROUNDS, warm_up=batch == BATCHES[0])
        share = rates["mixed"] / rates["base"]
        rows.append([batch, rates["base"], rates["mixed"], share])
    print_table(["Requests", "Base, tokens/s", "Four adapters", "Share of base"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
