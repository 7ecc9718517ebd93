"""The scaler on made-up figures and in the simulator, the workers' meter, and Serve's part."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.deployment_scheduler import (
    DeploymentDownscaleRequest,
    DeploymentScheduler,
    SpreadDeploymentSchedulingPolicy,
)

from prefixserve.configs.settings import AutoscalingSettings
from prefixserve.deploy.autoscaling.leaving import prefer_cheapest
from prefixserve.deploy.autoscaling.scaler import Scaler
from prefixserve.deploy.simulator.autoscaler import Scaling
from prefixserve.deploy.simulator.profile import H100_8B
from prefixserve.deploy.simulator.replay import Replay, Scenario
from prefixserve.deploy.simulator.results import Goal, measure
from prefixserve.workers.common.protocol.events import Rates, Stats
from prefixserve.workers.common.protocol.messages import WarmUp
from prefixserve.workers.common.protocol.outputs import Delta, Output, Prefill
from prefixserve.workers.common.protocol.scaling import ScalingStats
from prefixserve.workers.serving.scaling_meter import ScalingMeter
from support import traces
from support.engines import make_request
from support.fake_fleet import until
from support.routing import load
from support.scripted_fleet import ScriptedFleet


def settings(**fields):
    return AutoscalingSettings(**{"max_workers": 100} | fields)


def targets(scaler, seconds, rates=lambda at_s: {}, **levels):
    """The target after each second, for one worker that reports for the whole fleet."""
    totals, target, history = {}, 1, []
    for at_s in range(seconds):
        for name, rate in rates(at_s).items():
            totals[name] = totals.get(name, 0) + rate
        now = {name: level(at_s) if callable(level) else level for name, level in levels.items()}
        stats = {index: ScalingStats() for index in range(target)}
        target = scaler.decide(at_s, target, stats | {0: ScalingStats(**totals, **now)})
        history.append(target)
    return history


def steady(missed=0.0, unavoidable=0.0):
    """Four workers' worth of work."""
    rates = {"arrived": 10, "answered": 10, "work_s": 3.99}
    return lambda _: rates | {"missed": 10 * missed, "unavoidable": 10 * unavoidable}


def test_scaling_by_requests_waits_for_its_delays():
    history = targets(Scaler(settings(), 1), 500, requests=lambda at_s: 64 if at_s < 100 else 0)
    assert (history.index(4), history.index(1, 10)) == (10, 402)  # the average takes 2 s to fall


@pytest.mark.parametrize(
    ("goals", "levels", "workers"),
    [
        ({}, {}, 7),  # 4 + 1.5 x sqrt(4)
        ({"max_workers": 5}, {}, 5),
        ({}, {"backlog_s": 120}, 9),  # and two more, to clear it within a start-up time
        ({}, {"fullness": 9.5}, 12),  # at most 80% each
        ({"tpot_goal_s": 0.05}, {"decoding_s": 0.99}, 20),
    ],
)
def test_a_goal_asks_for_the_most_that_any_limit_needs(goals, levels, workers):
    scaler = Scaler(settings(ttft_goal_s=1, **goals), 1)
    assert targets(scaler, 3, steady(missed=0.045), **levels)[-1] == workers


def test_the_margin_follows_the_misses_that_more_workers_could_avoid():
    def settled(**shares):
        return targets(Scaler(settings(ttft_goal_s=1), 1), 600, steady(**shares))[-1]

    assert [settled(missed=share) for share in (0, 0.045, 0.2)] == [5, 7, 12]
    assert settled(missed=0.205, unavoidable=0.2) == 7


def test_workers_are_asked_for_ahead_of_a_rising_load():
    def rising(at_s):
        return {"arrived": at_s, "work_s": at_s / 10}

    scaler = Scaler(settings(ttft_goal_s=1), 1)
    wanted = targets(scaler, 400, rising)[-1]
    load_then = (400 + scaler.start_s) / 10
    assert wanted == pytest.approx(load_then + 1.5 * load_then**0.5, abs=1)


def test_a_start_is_timed_from_the_request_for_a_worker():
    scaler = Scaler(settings(ttft_goal_s=1), 1)
    scaler.decide(0, 1, {})
    scaler.decide(200, 1, {"slow": ScalingStats()})
    assert scaler.start_s == (60 + 200) / 2


def test_the_meter_counts_each_miss_once_and_knows_which_no_fleet_could_avoid():
    clock = SimpleNamespace(now=0.0)
    meter = ScalingMeter(settings(ttft_goal_s=1, tpot_goal_s=0.1), lambda: clock.now)
    worker = load(rates=Rates(0.01, 0.01, 0, 0), blocks_used=1, blocks_total=4)
    for name in ("good", "stalled", "queued", "long", "cancelled"):
        meter.arrive(name, 500)
    meter.forget("cancelled")

    def step(at_s, names, tokens, cached=None):
        clock.now = at_s
        prefill = None if cached is None else Prefill(cached, 0)
        deltas = [Delta(0, [1] * tokens, "")]
        meter.observe([Output(n, deltas, prefill, finished=not prefill) for n in names], worker)

    step(0.5, ["good", "stalled"], 1, cached=480)
    step(1.4, ["good"], 10)
    step(2.0, ["queued"], 1, cached=480)
    step(6.0, ["long"], 1, cached=0)
    step(9.0, ["stalled", "queued", "long"], 10)
    stats = meter.stats(worker, 0, 0)
    assert (stats.arrived, stats.answered, stats.missed, stats.unavoidable) == (5, 4, 3, 1)
    assert (stats.saved_s, stats.fullness) == (pytest.approx(3 * 4.8), 0.25)
    assert not meter._timings


def test_a_simulated_fleet_follows_a_swinging_load_for_less_than_a_fixed_one():
    trace = traces.swinging(traces.as_trace(traces.documents(600)), 0.5, 2.5, 400)
    slow = {"token_s": 2e-4, "link_gb_per_s": 25, "cache_tokens": 2_000_000}
    profile = H100_8B.model_copy(update=slow)
    goal = Goal(10, 0.5)
    scaling = Scaling(settings(ttft_goal_s=goal.ttft_s, tpot_goal_s=goal.tpot_s), start_s=20)
    scaled = measure(trace, Scenario(profile, 1, scaling=scaling), goal)
    assert scaled.within_goal >= 0.95 and scaled.peak_workers > 2
    assert scaled.worker_hours < 0.8 * scaled.peak_workers * trace.duration_s / 3600


def test_a_simulated_worker_is_paid_from_its_start_and_warms_up_before_its_first_request():
    shared = list(range(16))
    lines = [traces.line(n / 2, 8704, 200, [*shared, 100 + n]) for n in range(60)]
    profile = H100_8B.model_copy(update={"link_gb_per_s": 25})
    scaling = Scaling(settings(max_workers=2, target_requests=1, upscale_delay_s=0), start_s=10)
    replay = Replay(traces.as_trace(lines), Scenario(profile, 1, scaling=scaling))
    first = next(each for each in replay.served if each.reservation.worker_id == "1")
    assert first.arrived_at_s >= 12 and first.reservation.reuse[:3] == (8192, 8192, 0)
    end_s = max(each.finished_at_s for each in replay.served)
    assert 3600 * replay.worker_hours == pytest.approx(2 * end_s - 2)


def test_routers_keep_requests_from_a_new_worker_until_it_is_warm():
    async def main():
        fleet = ScriptedFleet(workers=2)
        old, new = fleet.workers
        old.stats = Stats(steps=1)
        old.load = load(running=200, decoding=200, rates=old.load.rates)
        del fleet.workers[1]
        fleet.model = fleet.model.model_copy(update={"workers": 1})
        async with fleet:
            await new.listen()
            fleet.workers.append(new)
            assert await new.next_command() == WarmUp("warm/w1", [old.peer], 2)
            asked = [fleet.ask(make_request([1] * 40, 1))]
            old.finish(await old.next_command())
            new.say(warm=True)
            await until(lambda: not fleet.router.fleet.workers["w1"].warming)
            asked.append(fleet.ask(make_request([2] * 40, 1)))
            new.finish(await new.next_command())
            await asyncio.gather(*asked)

    asyncio.run(main())


@pytest.mark.parametrize(("count", "expected"), [(1, "c"), (2, "bc"), (4, "abcd")])
def test_serve_stops_the_cheapest_of_the_workers_whose_nodes_it_would_free(count, expected):
    nodes = SimpleNamespace(get_node_labels=lambda node: {}, get_active_node_ids=set)
    scheduler = DeploymentScheduler(nodes, "head", None)
    deployment = DeploymentID("workers")
    scheduler.on_deployment_created(deployment, SpreadDeploymentSchedulingPolicy())
    placed = {"a": ("1", 5), "b": ("2", 4), "c": ("3", 3), "d": ("head", 1), "e": ("head", 2)}
    for name, (node, _) in placed.items():
        scheduler.on_replica_running(ReplicaID(name, deployment), node)
    prefer_cheapest(deployment, {ReplicaID(n, deployment): cost for n, (_, cost) in placed.items()})
    stopped = scheduler.schedule({}, {deployment: DeploymentDownscaleRequest(deployment, count)})
    assert "".join(sorted(each.unique_id for each in stopped[deployment])) == expected
