"""What a decoding step costs in Python: scheduling, batch building and commit.

The engine and the runner are the real ones. The kernels do nothing, and there is no drafting or
detokenizing. Each figure is the mean over 32 steps, so it includes hashing and publishing blocks.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

from prefixserve.kernels.reference.backend import ReferenceKernels
from prefixserve.workers.common.gc_tuning import calm_collector
from prefixserve.workers.engine.sampling import stops

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, interleave, print_table, save_json, seconds
from support.checkpoints import VOCABULARY, save_tiny_model
from support.engines import make_engine, make_request

STEPS, ROUNDS, PROMPT_TOKENS = 32, 9, 512


class IdleKernels(ReferenceKernels):
    def record(self, launches):
        return lambda: None

    def embed(self, *arguments):
        pass

    linear = embed

    def sample(self, logits, metadata, strategy, window, out):
        out.tokens.numpy()[:] = 7
        out.counts.numpy()[:] = 1


class Silence:
    def __init__(self, decode, prompt):
        pass

    def add(self, token):
        return ""


def decoding(model, sequences):
    engine = make_engine(
        model,
        IdleKernels(),
        kv_cache_gb=8,
        max_running_sequences=sequences,
        max_step_tokens=8192,
        speculation={"drafter": "none"},
    )
    calm_collector()
    rng = random.Random(0)
    for seed in range(sequences):
        prompt = rng.choices(range(VOCABULARY), k=PROMPT_TOKENS + seed % 16)
        with mock.patch.object(stops, "Detokenizer", Silence):
            engine.add(engine.prepare(make_request(prompt, 1024, 1.0, seed=seed, token_ids={2})))
    while len(engine.step()) < sequences:
        pass

    def steps():
        for _ in range(STEPS):
            assert len(engine.step()) == sequences
            engine.load()

    return lambda: 1e3 * seconds(steps) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", help="where to save the figures")
    path = parser.parse_args().json
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(folder, num_hidden_layers=1)
        figures = interleave({n: decoding(model, n) for n in (1, 256, 2560)}, ROUNDS)
    print_table(
        ["Sequences", "ms a step", "µs a sequence"],
        [
            (n, f"{ms:.2f}", f"{Figure(tuple(1e3 * each / n for each in ms.samples)):.1f}")
            for n, ms in figures.items()
        ],
    )
    save_json(path, {"ms a step": figures})


if __name__ == "__main__":
    main()
