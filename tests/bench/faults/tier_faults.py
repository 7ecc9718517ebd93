"""Injects faults into the disk tier and the link between peers, under real kernels."""

import argparse
import asyncio
import logging
import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table, save_json
from support.checkpoints import save_tiny_model
from support.engines import REAL_MODEL
from support.tier_faults import FAULTS, inject


def survive(model, count, seed):
    rng = Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder, "model")) if model == "tiny" else model
        return asyncio.run(inject(model, Path(folder, "kv"), rng.choices(FAULTS, k=count), rng))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL, help="`tiny` has two random layers.")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--processes", type=int, default=2, help="Each has a seed of its own.")
    parser.add_argument("--json")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    model, size = arguments.model, arguments.processes
    shares = [(model, len(range(seed, arguments.faults, size)), seed) for seed in range(size)]
    with multiprocessing.get_context("fork").Pool(size) as pool:
        counts = sum(pool.starmap(survive, shares), Counter())
    print_table(["Fault", "Survived"], counts.most_common())
    save_json(arguments.json, {"model": model, "survived": counts})


if __name__ == "__main__":
    main()
