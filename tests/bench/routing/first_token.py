"""Where the time to the first token goes beyond its floor, on eight simulated workers with tiers.

Whenever a worker plans a step, each of its unanswered requests is put in a state, and the time
until its next plan counts for that state.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean
from unittest import mock

from prefixserve.deploy.simulator.bounds import floor_ttft_s, prompt_seconds
from prefixserve.deploy.simulator.profile import H100_8B
from prefixserve.deploy.simulator.replay import Replay, Scenario
from prefixserve.deploy.simulator.trace import read_trace
from prefixserve.deploy.simulator.worker import SimulatedWorker

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table
from bench.routing.routing_grid import HOST, LINKS

COMPUTED = "Sharing its steps with other requests"


def state_of(worker, seq_group):
    if any(sequence.seq_group is seq_group for sequence in worker._plan.sequences):
        return COMPUTED
    if worker.scheduler.tiers.loader.requests[seq_group].transfer:
        return "Fetching from a peer" if seq_group.request.fetch else "Loading from host memory"
    return "Waiting for blocks, or behind other prompts"


def time_states(trace, scenario):
    """The served requests, and the seconds that they all spent in each state."""
    seconds, last_plans = Counter(), {}
    begin_run = SimulatedWorker.begin_run

    def begin_and_count(worker, now_s, skip_ahead):
        begin_run(worker, now_s, skip_ahead)
        then_s, states = last_plans.get(worker, (now_s, ()))
        for state in states:
            seconds[state] += now_s - then_s
        requests = worker.scheduler.waiting + worker.scheduler.running
        unanswered = [r for r in requests if len(r.sequences[0].tokens) == len(r.request.prompt)]
        last_plans[worker] = now_s, [state_of(worker, each) for each in unanswered]

    with mock.patch.object(SimulatedWorker, "begin_run", begin_and_count):
        return Replay(trace, scenario).served, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format")
    trace = read_trace(parser.parse_args().trace)
    profile = H100_8B.model_copy(update=HOST | LINKS)
    served, seconds = time_states(trace, Scenario(profile, 8))
    parts = {state: total_s / len(served) for state, total_s in seconds.items()}
    mean_s = fmean(each.ttft_s for each in served)
    parts["Waiting for the step in progress"] = mean_s - sum(parts.values())
    alone_s = fmean(
        prompt_seconds(profile, each.cached_tokens, each.arrival.prompt_tokens) for each in served
    )
    parts[COMPUTED] -= alone_s
    parts["The floor"] = floor_ttft_s(trace, profile)
    parts["Computing what no tier had kept"] = alone_s - parts["The floor"]
    rows = [(name, round(1000 * part_s)) for name, part_s in Counter(parts).most_common()]
    print_table(("Part of the mean TTFT", "ms"), rows)


if __name__ == "__main__":
    main()
