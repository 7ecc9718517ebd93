"""Writes the manual's tables from the benchmarks' saved JSON. Run it after saving a new result.

A table follows a line `<!-- results: NAME -->`. NAME is a function here, or else a file that
`print_table` saved.
"""

import json
import re
from functools import partial
from itertools import product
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


def _against_the_best(name):
    yield "Setting", "Mean TTFT", "/ best", "p90 / best", "TPOT / best", "Hit rate", "Within goal"
    for setting, (ours, *others) in saved(name).items():
        keys = "ttft_mean_s", "ttft_p90_s", "tpot_mean_s"
        ratios = [f"{ours[key] / min(each[key] for each in others):.3f}" for key in keys]
        shares = [f"{ours[key]:.1%}" for key in ("hit_rate", "within_goal")]
        yield setting, f"{1000 * ours['ttft_mean_s']:.0f} ms", *ratios, *shares


routing_grid = partial(_against_the_best, "routing_grid")
routing_tiers = partial(_against_the_best, "routing_tiers")


def routing_split():
    yield "Setting", "Gap p99", "TPOT p99", "TPOT mean", "Mean TTFT"
    keys = "token_gap_p99_s", "tpot_p99_s", "tpot_mean_s", "ttft_mean_s"
    for setting, [found] in saved("routing_split").items():
        yield setting, *(f"{_median(figure(1000 * found[key]))} ms" for key in keys)


def routing_live():
    yield "Policy", "Mean TTFT, ms", "Hit rate, %", "Load, %", "TTFT simulated at those rates, ms"
    scales = {"ttft_mean_s": 1000, "hit_rate": 100, "load": 100, "simulated_ttft_mean_s": 1000}
    for policy, runs in saved("routing_live").items():
        yield (
            f"`{policy}`",
            *(figure([by * run[key] for run in runs]) for key, by in scales.items()),
        )


def _files(name):
    models = {"smol360": "SmolLM2-360M", "smol1700": "SmolLM2-1.7B", "granite": "Granite 1B-A400M"}
    results = saved(name)
    for (short, model), kind in product(models.items(), ("Q8_0", "Q4_0", "Q4_K_M")):
        if found := results.get(f"{short}-{kind}"):
            yield model, kind, found


def _against_llama_cpp(name):
    works = "Decode, 1 sequence", "Decode, 16 sequences", "Prefill of 512"
    yield "Model", "Type", *works, "Decode of 1, of memory bandwidth", "Rounds"
    for model, kind, found in _files(name):
        sides = [(figure(found[work]["ours"]), figure(found[work]["peer"])) for work in works]
        cells = [f"{_median(a)} / {_median(b)} = **{_median(a / b)}**" for a, b in sides]
        one = found[works[0]]
        yield model, kind, *cells, f"{figure(one['share']).median:.0%}", len(one["ours"])


quantised = partial(_against_llama_cpp, "quantised")
quantised_avx2 = partial(_against_llama_cpp, "quantised_avx2")


def worker_kills():
    found = saved("worker_kills")
    moved = sum(count for name, count in found.items() if name.startswith("moved"))
    yield "Streams", "Kills", "Moved", "Lost", "Different"
    yield found["streams"], found["kills"], moved, found["lost"], found["altered"]


def bandwidth():
    yield "Weights", "Our GB/s", "The machine's", "Share, %"
    for model, (ours, machine) in saved("bandwidth")["ours and the machine's"].items():
        rates = [f"{figure(each).median / 1e9:.1f}" for each in (ours, machine)]
        shares = [100 * share for share in (figure(ours) / figure(machine)).samples]
        yield model.partition("/")[2], *rates, figure(shares)


def quantised_quality():
    yield "Model", "Type", "Perplexity", "`llama-perplexity`", "Change", "File, MB", "Peak, MB"
    for model, kind, found in _files("quantised_quality"):
        ours, theirs, _, peak, size = found.values()
        scores = f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"
        yield model, kind, *scores, round(size / 1e6), f"{peak / 1e6:,.0f} ({peak / size:.2f} x)"


def _median(value):
    return format(value).partition(" ")[0]


def markdown(name):
    header, *rows = globals()[name]() if name in globals() else printed(name)
    lines = [" | ".join(["", *map(_cell, row), ""]).strip() for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines).replace("|  |", "| |") + "\n"


def _cell(value):
    if isinstance(value, Figure):
        return _median(value) if len(value.samples) == 1 else format(value)
    return f"{value:,}" if isinstance(value, int) else value


def expected(page):
    return _TABLE.sub(lambda found: found[1] + markdown(found[2]), page.read_text())


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(expected(page))
