"""Writes the manual's tables from the benchmarks' saved JSON. Run it after saving a new result.

A table follows a line `<!-- results: NAME -->`. NAME is a function here, or else a file that
`print_table` saved, with a number after it for any table but its first.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure
from bench.common.peer_results import table

DOCS = Path(__file__).parents[3] / "docs"
_TABLE = re.compile(r"(<!-- results: (\w+)(?: (\d))? -->\n)(?:\|.*\n)*")


def saved(name):
    return json.loads((DOCS / "results" / f"{name}.json").read_text())


def figure(samples):
    return Figure(tuple(samples) if isinstance(samples, list) else (samples,))


def printed(name, number=None):
    found = saved(name)[int(number or 1) - 1]
    yield found["header"]
    for row in found["rows"]:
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


def peers():
    return table(saved("peers"))


def peers_llama():
    return table(saved("peers_llama"), "Set-up")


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


def tiers_live():
    reuse, pause = saved("tiers_reuse"), saved("tiers_failover")
    prefix, peer, fresh, chats = (reuse[n] for n in ("prefix", "peer", "nothing_reused", "chats"))
    yield "Work", "Without, s", "With, s", "Ratio"
    for work, (without, tiered) in {
        "First token after a 4,096-token prefix, from host memory": (
            prefix["cold_s"],
            prefix["host_s"],
        ),
        "The same from disk, after `kill -9` and with the files out of the page cache": (
            prefix["cold_s"],
            prefix["disk_s"],
        ),
        "The same from a peer: two workers in one process, over loopback, without router or HTTP": (
            peer["cold_s"],
            peer["peer_s"],
        ),
        "8 chats of 8 turns, two at a time, that grow to 4 times a 2,048-token cache": (
            chats["without_s"],
            chats["with_s"],
        ),
        "The longest pause in a 4,000-token chat whose worker is killed, with another idle": (
            pause["without_s"],
            pause["with_s"],
        ),
    }.items():
        slow, fast = figure(without).median, figure(tiered).median
        yield work, f"{slow:.3g}", f"{fast:.3g}", figure(slow / fast)
    times = (f"{figure(fresh[arm]).median:.3g}" for arm in ("plain", "tiered"))
    yield (
        "4 new prompts of 384 tokens, with 16 tokens out and nothing reused",
        *times,
        figure(fresh["ratio"]),
    )


def tier_index():
    found, keys = saved("tier_index"), ("lookup_ms", "write_ms", "start_up_ms", "index_mb")
    yield (
        "Blocks on disk",
        "Looking up 256, ms",
        "Writing 256, with eviction, ms",
        "Start-up, ms",
        "Index, MB",
    )
    for blocks in found["index_mb"]:
        yield int(blocks), *(_median(figure(found[key][blocks])) for key in keys)


def routing_bursts():
    cases = {
        "shared_prefix": "32 with one cached 256-token prefix, and 128 tokens of output",
        "long_after_beams": "Two unrelated 6,000-token prompts, after beam searches",
    }
    yield "Burst", "Requests for each worker", "They finish after, s"
    for case, rounds in saved("routing_bursts").items():
        cells = (
            [" and ".join(str(each[at]) for each in shares) for shares in rounds] for at in (0, 1)
        )
        yield cases[case], *map("; ".join, cells)


def fault_simulation():
    found = saved("fault_simulation")
    columns = {
        "Kills": "kill",
        "Of a worker with requests": "kill of a busy worker",
        "Streams finished": "stream finished",
        "Of those, moved": "stream moved",
        "Ended with their router": "stream of a killed router",
        "Retryable 503s: lost while alone": "stream given up after running alone",
        "Retryable 503s: `max_moves`": "stream given up after max_moves",
        "Retryable 503s: no worker": "stream given up after worker_wait_s",
        "Poisoned streams told not to retry": "stream given up as poisoned",
        "Poisoned streams with a retryable 503": "stream poisoned, given up",
        "Seeds that failed a check": "failed seed",
    }
    yield "Outcome", "Count"
    for name, prefix in columns.items():
        keys = [key for key in found if key == prefix or key.startswith(f"{prefix} after")]
        yield name, sum(found[key] for key in keys)


def router_memory():
    megabytes, objects = zip(*saved("router_memory")["samples"], strict=True)
    yield "Median", "Warm-up", "2nd quarter", "3rd", "4th", "Growth"
    for name, series in {"Private MB": megabytes, "Python objects": objects}.items():
        size = len(series) // 4
        medians = [figure(list(series[at * size :][:size])).median for at in range(4)]
        yield name, *map(round, medians), f"{medians[3] / medians[1] - 1:+.2%}"


def quantised_quality():
    yield "File", "Perplexity", "`llama-perplexity`", "Change", "File, MB", "Peak, MB"
    for name, found in saved("quantised_quality").items():
        ours, theirs, _, peak, size = found.values()
        scores = f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"
        yield name, *scores, round(size / 1e6), f"{peak / 1e6:,.0f} ({peak / size:.2f} x)"


def _median(value):
    return format(value).partition(" ")[0]


def markdown(name, number):
    header, *rows = globals()[name]() if name in globals() else printed(name, number)
    lines = [" | ".join(["", *map(_cell, row), ""]).strip() for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines).replace("|  |", "| |") + "\n"


def _cell(value):
    if isinstance(value, Figure):
        return _median(value) if len(value.samples) == 1 else format(value)
    return f"{value:,}" if isinstance(value, int) else value


def expected(page):
    return _TABLE.sub(lambda found: found[1] + markdown(found[2], found[3]), page.read_text())


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(expected(page))
