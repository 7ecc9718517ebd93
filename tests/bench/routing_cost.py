"""How long a router takes to hash a prompt, choose one of 64 workers and book the request."""

import time
from random import Random
from statistics import median

from prefixserve.router.balancer import Balancer
from prefixserve.router.ledger import Demand
from prefixserve.router.policies import predicted_time
from prefixserve.workers.protocol.events import CacheEvents, Load, Rates, Report
from prefixserve.workers.protocol.hashing import CacheIdentity
from prefixserve.workers.protocol.requests import Request, Stops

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
        balancer.apply(Report(str(at), "", 0, CacheEvents(tuple(held)), load, snapshot=True))
    return balancer


def milliseconds(balancer, prompts):
    rows = []
    for prompt in prompts:
        started = time.perf_counter()
        demand = Demand.of(Request("id", prompt, Stops(100)), IDENTITY)
        hashed = time.perf_counter()
        booking = balancer.book(demand)
        booked = time.perf_counter()
        balancer.release(booking)
        rows.append((hashed - started, booked - hashed, booked - started))
    return [1000 * median(column) for column in zip(*rows, strict=True)]


def main():
    rng = Random(0)
    print("tokens  prompt   hash ms  choose ms  total ms  us/token")
    for length in (8_000, 80_000):
        prompt = rng.choices(range(100_000), k=length)
        balancer = full_fleet(rng, prompt)
        cases = {
            "cached": [prompt] * RUNS,
            "new": ([first, *prompt[1:]] for first in range(100_000, 100_000 + RUNS)),
        }
        for name, prompts in cases.items():
            hashing, choosing, total = milliseconds(balancer, prompts)
            figures = f"{hashing:8.2f} {choosing:10.2f} {total:9.2f} {1000 * total / length:9.3f}"
            print(f"{length:6}  {name:7} {figures}")


if __name__ == "__main__":
    main()
