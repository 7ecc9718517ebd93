"""What one tenant's grammars cost another tenant, on the real engine with SmolLM2-135M.

A neighbour streams one answer while another tenant sends 64 prompts with `n` = 4. The neighbour's
speed is taken until those prompts end, or for `--seconds`. The last rows have no neighbour.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from prefixserve.workers.common.protocol.requests import Tenant

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table
from support.engines import REAL_MODEL, make_engine, make_request

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
GRAMMARS = {
    "none": None,
    "JSON schema": f"start: %json {json.dumps(SCHEMA)}",
    "ambiguous": "start: s\ns: s s | s s s | /[a-z ]/",
}


def serve(engine, grammar, seconds, has_neighbour):
    """Return the neighbour's and the sender's tokens a second, and the longest step."""
    fields = {"n": 4, "grammar": grammar, "tenant": Tenant("sender")}
    requests = [make_request([504, 1000 + at], 16, 1.0, seed=at, **fields) for at in range(64)]
    unfinished = {request.id for request in requests}
    neighbour = make_request([504, 2644], 4000, 1.0, tenant=Tenant("neighbour"))
    for request in [neighbour] * has_neighbour + requests:
        engine.add(engine.prepare(request))
    tokens, longest_s = [0, 0], 0.0
    began = now = time.perf_counter()
    while unfinished and now - began < seconds:
        for output in engine.step():
            sent = output.request_id != neighbour.id
            tokens[sent] += sum(len(delta.token_ids) for delta in output.deltas)
            if output.finished:
                unfinished.discard(output.request_id)
        before, now = now, time.perf_counter()
        longest_s = max(longest_s, now - before)
    for request in [neighbour, *requests]:
        engine.cancel(request.id)
    return *(count / (now - began) for count in tokens), longest_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    settings = {"threads": arguments.threads, "kv_cache_gb": 1}
    engine, rows = make_engine(REAL_MODEL, **settings), []
    for has_neighbour in (True, False):
        for name, grammar in GRAMMARS.items():
            figures = serve(engine, grammar, arguments.seconds, has_neighbour)
            neighbour, sender, longest_s = (f"{figure:.2f}" for figure in figures)
            rows.append((name, neighbour if has_neighbour else "", sender, longest_s))
    header = ("Sender's grammar", "Neighbour, tokens/s", "Sender, tokens/s", "Longest step, s")
    print_table(header, rows)


if __name__ == "__main__":
    main()
