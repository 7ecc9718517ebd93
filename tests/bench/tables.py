"""Writes the manual's tables from the benchmarks' saved JSON. Run it after saving a new result.

A table follows a line `<!-- results: NAME -->`. NAME is a function here, or else a file that
`print_table` saved.
"""

import json
import re
from pathlib import Path

from measure import Figure

DOCS = Path(__file__).parents[2] / "docs"
_TABLE = re.compile(r"(<!-- results: (\w+) -->\n)(?:\|.*\n)*")


def saved(name):
    return json.loads((DOCS / "results" / f"{name}.json").read_text())


def figure(samples):
    return Figure(tuple(samples) if isinstance(samples, list) else (samples,))


def printed(name):
    [table] = saved(name)
    yield table["header"]
    for row in table["rows"]:
        yield [figure(cell) if isinstance(cell, list) else cell for cell in row]


def scheduling():
    yield "Decoding sequences", "ms a step", "µs a sequence"
    for count, samples in saved("scheduling")["ms a step"].items():
        each = f"{1000 * figure(samples).median / int(count):.1f}" if int(count) > 1 else ""
        yield f"{int(count):,}", figure(samples), each


def overlap():
    yield "Streams", "Share of the time that the device works, %"
    for streams, samples in saved("overlap").items():
        yield streams, figure(samples)


def parallel():
    yield "Tokens/s", "One rank", "Two ranks", "Ratio", "Ratio over gloo, on loopback"
    over_gloo = saved("parallel_gloo")["rates"]
    for work, rates in saved("parallel")["rates"].items():
        one, two = (figure(rates[size]) for size in ("one", "two"))
        gloo = figure(over_gloo[work]["two"]) / figure(over_gloo[work]["one"])
        yield work, f"{one.median:.1f}", f"{two.median:.1f}", two / one, gloo


def markdown(name):
    header, *rows = globals()[name]() if name in globals() else printed(name)
    lines = [" | ".join(["", *map(_cell, row), ""]).strip() for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines).replace("|  |", "| |") + "\n"


def _cell(value):
    if isinstance(value, Figure):
        return format(value).partition(" ")[0] if len(value.samples) == 1 else format(value)
    return f"{value:,}" if isinstance(value, int) else value


def expected(page):
    return _TABLE.sub(lambda found: found[1] + markdown(found[2]), page.read_text())


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(expected(page))
