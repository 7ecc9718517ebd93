"""The default policy against every baseline, in the simulator. Only `hour` is timed."""

import argparse
import sys
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

from measure import print_table

from prefixserve.deploy.simulator.baselines import POLICY_NAMES
from prefixserve.deploy.simulator.bounds import capacity_speed
from prefixserve.deploy.simulator.profile import H100_8B
from prefixserve.deploy.simulator.replay import Scenario
from prefixserve.deploy.simulator.report import plot
from prefixserve.deploy.simulator.results import Goal, measure
from prefixserve.deploy.simulator.trace import read_trace

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import traces

GRID = list(product((8, 32), (400_000, 2_000_000), (0.5, 0.85)))
SHAPES = (traces.hot_prefix, traces.documents, traces.bursts, traces.agents, traces.unrelated)
HEADER = ("Setting", "Mean TTFT", "/ round robin", "/ best", "p90 / best", "TPOT / best")
HEADER += ("Hit rate", "/ pooled", "Two routers / one")


def scenario_at(trace, workers, cache_tokens, load, **fields):
    profile = H100_8B.model_copy(update={"cache_tokens": cache_tokens})
    speed = load * capacity_speed(trace, profile, workers)
    return Scenario(profile, workers, speed=speed, **fields)


def compare(name, trace, scenario):
    """A table's row, and the results. `best` is the lowest of any baseline, figure by figure."""
    results = {p: measure(trace, replace(scenario, policy=p), Goal()) for p in POLICY_NAMES}
    ours, *baselines = results.values()
    two = measure(trace, replace(scenario, routers=2), Goal())
    ratios = [ours.ttft_mean_s / results["round_robin"].ttft_mean_s] + [
        getattr(ours, figure) / min(getattr(baseline, figure) for baseline in baselines)
        for figure in ("ttft_mean_s", "ttft_p90_s", "tpot_mean_s")
    ]
    pooled = f"{ours.hit_rate / ours.pooled_hit_rate:.3f}" if ours.pooled_hit_rate else "-"
    row = (name, f"{1000 * ours.ttft_mean_s:.0f} ms", *(f"{ratio:.3f}" for ratio in ratios))
    row += (f"{ours.hit_rate:.1%}", pooled, f"{two.ttft_mean_s / ours.ttft_mean_s:.3f}")
    return row, list(results.values())


def twenty_minutes(trace, start_minute):
    kept = [a for a in trace.arrivals if 0 <= a.at_s - 60 * start_minute < 1200]
    return replace(trace, arrivals=tuple(a._replace(at_s=a.at_s - kept[0].at_s) for a in kept))


def grid(trace, options):
    trace, rows, results = twenty_minutes(trace, options.start_minute), [], []
    for workers, cache, load in GRID:
        scenario = scenario_at(trace, workers, cache, load, seed=options.seed)
        row, each = compare(f"{workers} x {cache / 1e6:g}M, {load:.0%}", trace, scenario)
        print(*row, file=sys.stderr)
        rows.append(row)
        results += each
    print_table(HEADER, rows)
    if options.plot:
        plot(results, options.plot)


def shapes(trace, options):
    """Eight workers of 2M tokens at 85% load, or 60% where half of them run at half speed."""
    rows = []
    for shape in SHAPES:
        made = traces.as_trace(shape(2000, seed=1))
        scenario = scenario_at(made, 8, 2_000_000, 0.85, seed=options.seed)
        rows.append(compare(shape.__name__, made, scenario)[0])
    trace = twenty_minutes(trace, options.start_minute)
    scenario = scenario_at(trace, 8, 2_000_000, 0.6, seed=options.seed, slowdowns=(1, 1, 2, 2))
    print_table(HEADER, [*rows, compare("unequal workers", trace, scenario)[0]])


def hour(trace, options):
    for cache, speed in ((400_000, 1), (2_000_000, 3)):
        scenario = Scenario(H100_8B.model_copy(update={"cache_tokens": cache}), 8, speed=speed)
        started = time.perf_counter()
        measure(trace, scenario, Goal())
        print(f"8 x {cache / 1e6:g}M at speed {speed}: {time.perf_counter() - started:.1f} s")


def main():
    parts = {part.__name__: part for part in (grid, shapes, hour)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--start-minute", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    parts[options.part](read_trace(options.trace), options)


if __name__ == "__main__":
    main()
