"""Scaling to a goal against scaling by requests, in the simulator, while a trace's rate swings."""

import argparse
import sys
from itertools import product
from pathlib import Path

from prefixserve.configs.settings import AutoscalingSettings
from prefixserve.deploy.simulator.autoscaler import Scaling
from prefixserve.deploy.simulator.profile import H100_8B
from prefixserve.deploy.simulator.replay import Scenario
from prefixserve.deploy.simulator.results import Goal, measure
from prefixserve.deploy.simulator.trace import read_trace

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table
from support.traces import swinging

HEADER = ("Scaled to", "Within goal", "Worker-hours", "Peak workers", "Mean TTFT")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format")
    parser.add_argument("--speeds", nargs=2, type=float, default=(0.5, 2.5), help="low and high")
    parser.add_argument("--period-minutes", type=float, default=20)
    parser.add_argument(
        "--targets", nargs="*", type=float, default=(3, 4, 5, 6, 8), help="requests"
    )
    parser.add_argument("--downscale-delays-s", nargs="+", type=float, default=(300, 60, 10))
    parser.add_argument("--ttft-goal", type=float, default=Goal().ttft_s)
    parser.add_argument("--cache-tokens", type=int, default=2_000_000)
    parser.add_argument("--workers", type=int, default=3, help="the least, and the first")
    parser.add_argument("--max-workers", type=int, default=32)
    options = parser.parse_args()

    trace = swinging(read_trace(options.trace), *options.speeds, 60 * options.period_minutes)
    profile = H100_8B.model_copy(update={"cache_tokens": options.cache_tokens})
    goal = Goal(options.ttft_goal)
    rules = {"The goal": {"ttft_goal_s": goal.ttft_s, "tpot_goal_s": goal.tpot_s}}
    for delay_s, target in product(options.downscale_delays_s, options.targets):
        fields = {"target_requests": target, "downscale_delay_s": delay_s}
        rules[f"{target:g} requests, down after {delay_s:g} s"] = fields
    rows = []
    for name, fields in rules.items():
        scaling = Scaling(AutoscalingSettings(max_workers=options.max_workers, **fields))
        result = measure(trace, Scenario(profile, options.workers, scaling=scaling), goal)
        figures = f"{result.within_goal:.1%}", f"{result.worker_hours:.2f}", result.peak_workers
        rows.append((name, *figures, f"{1000 * result.ttft_mean_s:,.0f} ms"))
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
