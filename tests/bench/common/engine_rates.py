"""Tokens a second of a bare engine with drafts off. No timed token is cached."""

import random
from contextlib import contextmanager

from bench.common.measure import seconds
from prefixserve.workers.common.gc_tuning import calm_collector
from support.engines import make_engine, make_request, run

PROMPT_TOKENS, DECODE_TOKENS = 128, 64

_random = random.Random(0)


def plain_engine(model, threads, **settings):
    settings |= {"kv_cache_gb": None, "speculation": {"drafter": "none"}}
    engine = make_engine(model, threads=threads, **settings)
    calm_collector()  # as a worker does
    return engine


def random_prompt(engine, length, source=_random):
    return source.choices(range(engine.worker_info.vocabulary), k=length)


def prefill_rate(engine, length):
    request = make_request(random_prompt(engine, length), max_tokens=1)
    return length / seconds(lambda: run(engine, request))


@contextmanager
def decoding(engine, sequences, prompt=PROMPT_TOKENS, tokens=DECODE_TOKENS, **sampling):
    """Each sequence has a prompt of its own, which later runs find in the cache."""
    requests = [
        make_request(
            random_prompt(engine, prompt, random.Random(f"{seed}")),
            4 * tokens,
            seed=seed,
            **sampling,
        )
        for seed in range(sequences)
    ]
    for request in requests:
        engine.add(engine.prepare(request))
    while len(engine.step()) < sequences:
        pass
    yield
    for request in requests:
        engine.cancel(request.id)


def decode_rate(engine, sequences, prompt=PROMPT_TOKENS, tokens=DECODE_TOKENS, **sampling):
    """Whole steps, from scheduling to detokenizing, once every prompt has been computed."""
    outputs = []
    with decoding(engine, sequences, prompt, tokens, **sampling):
        taken = seconds(lambda: [outputs.extend(engine.step()) for _ in range(tokens)])
    return sum(len(delta.token_ids) for output in outputs for delta in output.deltas) / taken
