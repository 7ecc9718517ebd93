"""The rows of a race against several peers: how they are saved, and the fastest peer of each."""

import json
import os
from pathlib import Path

from bench.common.measure import Figure, save_json

OURS = "prefixserve"
PEERS = ("llama.cpp", "ik_llama.cpp", "OpenVINO", "vLLM")


def add_arguments(parser):
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--name", help="of the model in the results")
    parser.add_argument("--json", type=Path, help="where to save the rows, beside earlier ones")


def against_the_fastest(figures):
    """Return the peer with the highest median, and our ratio to it in each round."""
    peer = max((name for name in PEERS if name in figures), key=lambda name: figures[name].median)
    return peer, figures[OURS] / figures[peer]


def report(args, work, figures, settings=None, share=""):
    """Print a row, and save it at once, so that a run that is cut short keeps its earlier rows."""
    peer, ratio = against_the_fastest(figures)
    rates = ", ".join(f"{side} {figure}" for side, figure in figures.items())
    print(f"{work}: {ratio} x {peer}. {rates}. {share} {settings or ''}", flush=True)
    if args.json:
        saved = json.loads(args.json.read_text()) if args.json.exists() else {}
        row = {"rates": figures, "settings": settings or {}, "share": share}
        saved.setdefault(args.name or args.model, {})[work] = row
        save_json(args.json, saved)


def table(saved, first_column="Model"):
    """Yield the header and the rows of a table, with a column for each peer that ran at all."""
    rows = [(model, *row) for model, works in saved.items() for row in works.items()]
    sides = [side for side in (OURS, *PEERS) if any(side in row["rates"] for *_, row in rows)]
    has_shares = any(row["share"] for *_, row in rows)
    yield first_column, "Work", *sides, "Over the fastest", *["Of the limit"] * has_shares
    earlier = None
    for model, work, row in rows:
        figures = {side: Figure(tuple(samples)) for side, samples in row["rates"].items()}
        medians = [Figure((figures[side].median,)) if side in figures else "" for side in sides]
        _, ratio = against_the_fastest(figures)
        yield "" if model == earlier else model, work, *medians, ratio, *[row["share"]] * has_shares
        earlier = model
