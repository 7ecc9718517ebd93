"""Runs the fault simulation over many seeds, or replays one and prints all that happened."""

import argparse
import gc
import json
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.simulation.run import KILLS, Violation, show, simulate


def run(stress, seed):
    began_s = time.process_time()
    try:
        world = simulate(seed, stress=stress)
    except Violation as violation:
        command = f"{sys.argv[0]} --replay {seed}{' --stress' * stress}"
        print(f"{violation}\nTo replay it: {command}\n", file=sys.stderr)
        return Counter({"failed seed": 1})
    seconds = {"virtual second": world.now, "CPU second": time.process_time() - began_s}
    return world.counts + Counter(seconds)


def replay(seed, kills, stress):
    try:
        print(*map(show, simulate(seed, kills, stress=stress).trace), sep="\n")
    except Violation as violation:
        print(*map(show, violation.trace), sep="\n")
        sys.exit(str(violation))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10_000, help=f"A seed has {KILLS} or so.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, help="By default, one for each core.")
    parser.add_argument("--replay", type=int, metavar="SEED")
    parser.add_argument("--stress", action="store_true", help="Lift the limits on failover.")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()

    gc.freeze()
    if arguments.replay is not None:
        replay(arguments.replay, min(arguments.kills, KILLS), arguments.stress)
        return
    seeds = range(arguments.first_seed, arguments.first_seed - (-arguments.kills // KILLS))
    total, counts = Counter(), {}
    with ProcessPoolExecutor(arguments.processes) as pool:
        for done, found in enumerate(pool.map(partial(run, arguments.stress), seeds), 1):
            total += found
            counts = {"seed": done, "failed seed": 0} | {k: round(total[k]) for k in sorted(total)}
            if arguments.json:  # so that an interrupted run leaves its figures
                arguments.json.write_text(json.dumps(counts, indent=1) + "\n")
    print(*(f"{count:9,} {kind}" for kind, count in counts.items()), sep="\n")
    sys.exit(bool(total["failed seed"]))


if __name__ == "__main__":
    main()
