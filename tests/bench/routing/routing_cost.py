"""How long a router takes to hash a prompt, choose one of 64 workers and reserve it."""

import sys
import time
from functools import partial
from itertools import count, repeat
from pathlib import Path
from random import Random

from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.ledger import RoutingRequest
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol.events import CacheEvents, Load, Rates, Report
from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.common.protocol.requests import Request, Stops

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table

WORKERS, BLOCKS, RUNS = 64, 25_000, 200
IDENTITY = CacheIdentity("model", "bfloat16", 16)
RATES = Rates(6e-3, 25e-6, 0.9e-9, 45e-9)


def full_fleet(rng, prompt):
    """Every cache is full, and every worker holds a different length of the prompt."""
    balancer = Balancer(predicted_time, IDENTITY.block_size, rng)
    hashes = IDENTITY.prompt_hashes(Request("", prompt, Stops(1)))
    for at in range(WORKERS):
        held = hashes[: len(hashes) * (at + 1) // WORKERS]
        held += [rng.randbytes(16) for _ in range(BLOCKS - len(held))]
        load = Load(20, 1, rng.randrange(9000), 10**7, 20, 200_000, 13_000, BLOCKS, RATES)
        balancer.add_worker(str(at))
        balancer.apply(Report(str(at), CacheEvents(tuple(held)), load))
    return balancer


def milliseconds(balancer, prompt, first_tokens):
    """`first_tokens` may make the prompt a new one."""
    prompt = [next(first_tokens), *prompt[1:]]
    started = time.perf_counter()
    reservation = balancer.reserve(RoutingRequest.of(Request("id", prompt, Stops(100)), IDENTITY))
    elapsed = time.perf_counter() - started
    balancer.release(reservation)
    return 1000 * elapsed


def main():
    rng, arms = Random(0), {}
    for length in (8_000, 80_000):
        prompt = rng.choices(range(100_000), k=length)
        balancer = full_fleet(rng, prompt)
        for kind, first_tokens in (("cached", repeat(prompt[0])), ("new", count(100_000))):
            arms[kind, length] = partial(milliseconds, balancer, prompt, first_tokens)
    figures = interleave(arms, RUNS, warm_up=True)
    rows = []
    for kind in ("cached", "new"):
        short, long = figures[kind, 8_000], figures[kind, 80_000]
        rows.append((kind, *(f"{each.median:.2f}" for each in (short, long, long / short))))
    print_table(("Prompt", "8,000 tokens (ms)", "80,000 tokens (ms)", "Ratio"), rows)


if __name__ == "__main__":
    main()
