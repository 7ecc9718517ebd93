"""The default policy against every baseline, in the simulator. Only `hour` is timed."""

import argparse
import sys
import time
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

from prefixserve.deploy.simulator.baselines import POLICY_NAMES
from prefixserve.deploy.simulator.bounds import capacity_speed
from prefixserve.deploy.simulator.profile import H100_8B
from prefixserve.deploy.simulator.replay import Scenario
from prefixserve.deploy.simulator.report import plot
from prefixserve.deploy.simulator.results import Goal, measure
from prefixserve.deploy.simulator.trace import read_trace

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table, save_json
from support import traces

CACHES, LOADS = (400_000, 2_000_000), (0.5, 0.85)
SHAPES = (traces.hot_prefix, traces.documents, traces.bursts, traces.agents, traces.unrelated)
HEADER = ("Setting", "Mean TTFT", "/ best", "p90 / best", "TPOT / best", "Hit rate", "Within goal")

HOST, LINKS = {"host_cache_tokens": 1_600_000}, {"link_gb_per_s": 25}
TIERS = {
    "0.4M, 1.6M on the host": HOST,
    "0.4M, 1.6M on the host, links": HOST | LINKS,
    "2M": {"cache_tokens": 2_000_000},
}


def scenario_at(trace, workers, cache_tokens, load, **fields):
    profile = H100_8B.model_copy(update={"cache_tokens": cache_tokens})
    speed = load * capacity_speed(trace, profile, workers)
    return Scenario(profile, workers, speed=speed, **fields)


def compare(name, trace, scenario, options):
    """A table's row, and the results. `best` is the lowest of any baseline, figure by figure."""
    policies = "predicted_time", *options.baselines
    results = [measure(trace, replace(scenario, policy=policy), Goal()) for policy in policies]
    ours, *baselines = results
    ratios = [
        getattr(ours, figure) / min(getattr(baseline, figure) for baseline in baselines)
        for figure in ("ttft_mean_s", "ttft_p90_s", "tpot_mean_s")
    ]
    row = (name, milliseconds(ours.ttft_mean_s), *(f"{ratio:.3f}" for ratio in ratios))
    row += (f"{ours.hit_rate:.1%}", f"{ours.within_goal:.1%}")
    print(*row, file=sys.stderr)
    return row, results


def report(header, compared, options):
    """`compared` has a row and its results for each setting."""
    print_table(header, [row for row, _ in compared])
    save_json(options.json, {row[0]: list(map(_brief, results)) for row, results in compared})


def _brief(result):
    figures = asdict(result).items()
    return {key: float(f"{v:.5g}") if isinstance(v, float) else v for key, v in figures}


def twenty_minutes(trace, start_minute):
    kept = [a for a in trace.arrivals if 0 <= a.at_s - 60 * start_minute < 1200]
    return replace(trace, arrivals=tuple(a._replace(at_s=a.at_s - kept[0].at_s) for a in kept))


def grid(trace, options):
    trace, compared = twenty_minutes(trace, options.start_minute), []
    for workers, cache, load in product(options.workers, CACHES, LOADS):
        scenario = scenario_at(trace, workers, cache, load, seed=options.seed)
        compared.append(
            compare(f"{workers} x {cache / 1e6:g}M, {load:.0%}", trace, scenario, options)
        )
    report(HEADER, compared, options)
    if options.plot:
        plot([r for _, results in compared for r in results], options.plot)


def shapes(trace, options):
    """Eight workers of 2M tokens at 85% load, or 60% where half of them run at half speed."""
    rows = []
    for shape in SHAPES:
        made = traces.as_trace(shape(2000, seed=1))
        scenario = scenario_at(made, 8, 2_000_000, 0.85, seed=options.seed)
        rows.append(compare(shape.__name__, made, scenario, options))
    trace = twenty_minutes(trace, options.start_minute)
    scenario = scenario_at(trace, 8, 2_000_000, 0.6, seed=options.seed, slowdowns=(1, 1, 2, 2))
    report(HEADER, [*rows, compare("unequal workers", trace, scenario, options)], options)


def tiers(trace, options):
    """Eight workers, and all of the trace at its own speed. The baselines have the same tiers."""
    scenarios = {
        name: Scenario(H100_8B.model_copy(update=fields), 8, seed=options.seed)
        for name, fields in TIERS.items()
    }
    report(
        HEADER, [compare(name, trace, each, options) for name, each in scenarios.items()], options
    )


def split(trace, options):
    """Eight workers in all, with links."""
    made, compared = traces.as_trace(traces.long_prompts(3000, seed=1)), []
    loads = [("long_prompts", made, 0.5), ("long_prompts", made, 0.85)]
    loads.append(("conversations", twenty_minutes(trace, options.start_minute), 0.5))
    for (name, requests, load), prefillers in product(loads, (0, 2, 4)):
        scenario = scenario_at(requests, 8, 400_000, load, seed=options.seed)
        profile = scenario.profile.model_copy(update=LINKS)
        fleet = {"workers": 8 - prefillers, "prefill_workers": prefillers}
        result = measure(requests, replace(scenario, profile=profile, **fleet), Goal())
        times = result.token_gap_p99_s, result.tpot_p99_s, result.tpot_mean_s, result.ttft_mean_s
        row = (f"{name}, {load:.0%}, {8 - prefillers} + {prefillers}", *map(milliseconds, times))
        compared.append((row, [result]))
    report(("Setting", "Gap p99", "TPOT p99", "TPOT mean", "Mean TTFT"), compared, options)


def milliseconds(seconds):
    return f"{1000 * seconds:,.{int(seconds < 0.1)}f} ms"


def hour(trace, options):
    for cache, speed in ((400_000, 1), (2_000_000, 3)):
        scenario = Scenario(H100_8B.model_copy(update={"cache_tokens": cache}), 8, speed=speed)
        started = time.perf_counter()
        measure(trace, scenario, Goal())
        print(f"8 x {cache / 1e6:g}M at speed {speed}: {time.perf_counter() - started:.1f} s")


def main():
    parts = {part.__name__: part for part in (grid, shapes, tiers, split, hour)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("trace", type=Path, help="in Mooncake's format")
    parser.add_argument("--start-minute", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0)
    others = POLICY_NAMES[1:]
    parser.add_argument("--baselines", nargs="+", choices=others, default=others)
    parser.add_argument("--workers", nargs="+", type=int, default=(8, 32), help="for `grid`")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    parts[options.part](read_trace(options.trace), options)


if __name__ == "__main__":
    main()
