"""What the benchmarks share: interleaved runs, medians with their spread, and tables."""

import json
import os
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ATTEMPTS, MOST_STOLEN = 3, 0.03

_printed = []


@dataclass(frozen=True)
class Figure:
    """One quantity, measured once in each round."""

    samples: tuple[float, ...]

    @property
    def median(self):
        return statistics.median(self.samples)

    def __truediv__(self, other):
        """Round by round, so that the machine's drift cancels."""
        return Figure(tuple(a / b for a, b in zip(self.samples, other.samples, strict=True)))

    def __format__(self, spec):
        spec = spec or (",.0f" if self.median >= 100 else ".1f" if self.median >= 10 else ".2f")
        return f"{self.median:{spec}} ({min(self.samples):{spec}} to {max(self.samples):{spec}})"


def interleave(arms, rounds, warm_up=False):
    """Run `{name: function returning a number}` once a round, and return `{name: Figure}`.

    The order reverses every round, so no arm always follows the same one.
    """
    samples = {name: [] for name in arms}
    if warm_up:
        for arm in arms.values():
            arm()
    for turn in range(rounds):
        for name in reversed(arms) if turn % 2 else arms:
            samples[name].append(_undisturbed(arms[name]))
    return {name: Figure(tuple(values)) for name, values in samples.items()}


def _undisturbed(arm):
    """Repeat a run from which a virtual machine's host took much time, whatever its result."""
    for _ in range(ATTEMPTS):
        before, result, after = _ticks(), arm(), _ticks()
        spent = [end - start for start, end in zip(before, after, strict=True)]
        if spent[-1] <= 1 + MOST_STOLEN * sum(spent):
            break
    return result


def _ticks():
    """Time in each state of all cores. The last is stolen time."""
    return [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def print_table(header, rows):
    """As Markdown. The script's tables are also saved to $RESULTS: a JSON file, or a folder."""
    rows = [list(row) for row in rows]
    cells = [[format(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)
    if results := os.environ.get("RESULTS"):
        _printed.append({"header": list(header), "rows": rows})
        name = Path(sys.argv[0]).with_suffix(".json").name
        save_json(results if results.endswith(".json") else Path(results, name), _printed)


def save_json(path, results):
    """Each figure becomes the list of its rounds."""
    if path:
        Path(path).write_text(json.dumps(results, indent=1, default=lambda each: each.samples))


def spec_bench(path, count=None):
    """`count` evenly spaced questions of a Spec-Bench file, each with `category` and `turns`."""
    questions = [json.loads(line) for line in Path(path).read_text().splitlines()]
    count = min(count or len(questions), len(questions))
    return [questions[i * len(questions) // count] for i in range(count)]
