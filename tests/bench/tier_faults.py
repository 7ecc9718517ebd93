"""Injects faults into the disk tier and the link between peers, under a real model."""

import argparse
import asyncio
import logging
import sys
import tempfile
from pathlib import Path
from random import Random

from measure import print_table, save_json
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.engines import REAL_MODEL
from support.tier_faults import FAULTS, inject


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rng = Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        faults = rng.choices(FAULTS, k=arguments.faults)
        counts = asyncio.run(inject(arguments.model, folder, tqdm(faults, mininterval=10), rng))
    print_table(["Fault", "Survived"], counts.most_common())
    save_json(arguments.json, {"model": arguments.model, "survived": counts})


if __name__ == "__main__":
    main()
