"""Synthetic traces in Mooncake's format, each a list of its lines' objects."""

import json
from itertools import count
from random import Random

import numpy as np

from prefixserve.deploy.simulator.trace import Record, Trace

BLOCK = 512


class _Writer:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.lines = []
        self._ids = count()

    def blocks(self, how_many):
        return [next(self._ids) for _ in range(how_many)]

    def add(self, at_s, prefix, new_tokens, mean_output):
        """A request of the prefix's blocks and new tokens. Returns its full blocks."""
        ids = prefix + self.blocks(-(-new_tokens // BLOCK))
        length = len(prefix) * BLOCK + new_tokens
        output = 1 + int(self.rng.gammavariate(2, mean_output / 2))
        line = {"timestamp": at_s * 1000, "input_length": length, "output_length": output}
        self.lines.append({**line, "hash_ids": ids})
        return ids[: length // BLOCK]

    def tokens(self, median):
        return min(1 + int(median * self.rng.lognormvariate(0, 0.8)), 12 * median)

    def times(self, how_many):
        """Poisson arrivals over ten minutes."""
        return sorted(self.rng.uniform(0, 600) for _ in range(how_many))

    def done(self):
        return sorted(self.lines, key=lambda line: line["timestamp"])


def hot_prefix(requests, seed=0):
    """Every request is one 16,000-token prefix and a short suffix."""
    writer = _Writer(seed)
    prefix = writer.blocks(32)
    for at_s in writer.times(requests):
        writer.add(at_s, prefix, writer.tokens(300), 100)
    return writer.done()


def documents(requests, seed=0):
    """Questions about 300 documents whose popularity follows Zipf's law."""
    writer = _Writer(seed)
    texts = [writer.blocks(1 + writer.tokens(8000) // BLOCK) for _ in range(300)]
    weights = [1 / rank for rank in range(1, 301)]
    for at_s in writer.times(requests):
        writer.add(at_s, writer.rng.choices(texts, weights)[0], writer.tokens(400), 150)
    return writer.done()


def bursts(requests, seed=0):
    """Groups of eight requests that arrive at once and share a new document."""
    writer = _Writer(seed)
    for at_s in writer.times(requests // 8):
        text = writer.blocks(1 + writer.tokens(6000) // BLOCK)
        for _ in range(8):
            writer.add(at_s, text, writer.tokens(500), 150)
    return writer.done()


def agents(requests, seed=0):
    """Sessions of ten turns, each of which extends the last, under one of four system prompts."""
    writer = _Writer(seed)
    systems = [writer.blocks(8) for _ in range(4)]
    for at_s in writer.times(requests // 10):
        history = writer.rng.choice(systems)
        for _ in range(10):
            history = writer.add(at_s, history, writer.tokens(1200), 120)
            at_s += writer.rng.uniform(3, 9)
    return [line for line in writer.done() if line["timestamp"] < 600_000]


def unrelated(requests, seed=0):
    """Short prompts with nothing in common, and long answers."""
    writer = _Writer(seed)
    for at_s in writer.times(requests):
        writer.add(at_s, [], writer.tokens(1000), 400)
    return writer.done()


def long_prompts(requests, seed=0):
    """Chats with short prompts and long answers, and one request in ten with a long new prompt."""
    writer = _Writer(seed)
    for at_s in writer.times(requests):
        is_long = writer.rng.random() < 0.1
        writer.add(at_s, [], writer.tokens(20_000 if is_long else 500), 100 if is_long else 400)
    return writer.done()


def line(at_s, prompt, output, ids):
    lengths = {"input_length": prompt, "output_length": output}
    return {"timestamp": 1000 * at_s, "hash_ids": ids, **lengths}


def as_trace(lines):
    return Trace.of([Record(**line) for line in lines], BLOCK)


def write_trace(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def swinging(trace, low, high, period_s):
    """The same requests, at a speed that goes from `low` to `high` and back as a cosine."""
    times_s = np.arange(0, trace.duration_s / low + 2)
    speeds = low + (high - low) * (1 - np.cos(2 * np.pi * times_s / period_s)) / 2
    played_s = np.cumsum(speeds) - speeds[0]  # how much of the trace has been played by each time
    at_s = np.interp([arrival.at_s for arrival in trace.arrivals], played_s, times_s).tolist()
    arrivals = (each._replace(at_s=s) for each, s in zip(trace.arrivals, at_s, strict=True))
    return Trace(tuple(arrivals), trace.block_size)
