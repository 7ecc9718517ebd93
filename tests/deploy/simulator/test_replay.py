from dataclasses import replace

import pytest

from prefixserve.deploy.simulator.bounds import capacity_speed, pooled_hit_rate
from prefixserve.deploy.simulator.profile import H100_8B, Profile
from prefixserve.deploy.simulator.replay import Replay, Scenario
from prefixserve.deploy.simulator.results import Goal, measure
from support import traces
from support.traces import as_trace, line

ROUND = Profile(step_s=1, token_s=1e-3, pair_s=1e-6, context_s=1e-4, max_step_tokens=1000)


def at_load(lines, load, workers=4, profile=H100_8B, **fields):
    trace = as_trace(lines)
    speed = load * capacity_speed(trace, profile, workers)
    return trace, Scenario(profile, workers, speed=speed, **fields)


def test_times_follow_the_profile():
    trace = as_trace([line(0, 1500, 4, [1, 2, 3]), line(100, 1100, 1, [1, 2, 4])])
    cold, warm = Replay(trace, Scenario(ROUND, 1)).served
    assert cold.ttft_s == pytest.approx(2 * 1 + 1500e-3 + sum(range(1500)) * 1e-6)
    assert cold.tpot_s == pytest.approx(1 + 1e-3 + (1501 + 1502 + 1503) / 3 * 1e-4)
    assert warm.cached_tokens == warm.reservation.cached_tokens == 1024
    assert warm.ttft_s == pytest.approx(1 + 76e-3 + sum(range(1024, 1100)) * 1e-6)


def test_a_request_joins_after_the_step_in_progress_and_stalls_the_decoding():
    profile = Profile(step_s=1, token_s=0.25, pair_s=0, context_s=0)
    trace = as_trace([line(0, 4, 11, [1]), line(5, 40, 1, [2])])
    early, late = Replay(trace, Scenario(profile, 1)).served
    assert late.first_token_at_s == 2 + 3 * 1.25 + (1 + 41 * 0.25)
    assert early.finished_at_s == 2 + 10 * 1.25 + 40 * 0.25


def test_skipping_ahead_changes_nothing_even_under_preemption():
    small = H100_8B.model_copy(update={"cache_tokens": 14_000})
    trace, scenario = at_load(traces.unrelated(60), 0.9, 2, small, policy="round_robin")
    fast, slow = (Replay(trace, scenario, skip_ahead=skip) for skip in (True, False))
    assert sum(worker.scheduler.preemptions for worker in fast.workers.values()) > 0
    for ours, theirs in zip(fast.served, slow.served, strict=True):
        assert (ours.ttft_s, ours.finished_at_s) == pytest.approx(
            (theirs.ttft_s, theirs.finished_at_s)
        )


def test_afterwards_the_index_holds_exactly_what_the_workers_do():
    small = H100_8B.model_copy(update={"cache_tokens": 60_000})
    replay = Replay(*at_load(traces.documents(150), 0.7, profile=small, routers=2))
    pools = [worker.scheduler.pool for worker in replay.workers.values()]
    assert all(pool.evictions and not pool.used for pool in pools)
    for router in {served.router for served in replay.served}:
        assert len(router.index) == len(set().union(*(pool.published[0] for pool in pools)))


def test_refused_requests_miss_the_goal():
    limits = {"cache_tokens": 1024, "max_running_sequences": 1, "max_waiting_requests": 1}
    lines = [line(0, 1000, 25, [1, 2]), *(line(0, 10, 1, [n]) for n in range(3))]
    scenario = Scenario(ROUND.model_copy(update=limits), 1)
    result = measure(as_trace(lines), scenario, Goal(ttft_s=1.5))
    assert (result.refused, result.within_goal, result.load) == (2, 0.25, None)


def test_the_pooled_cache_evicts_the_oldest_tail_first():
    lines = [line(0, 1025, 1, [1, 2, 3]), line(1, 1025, 1, [4, 5, 6]), line(2, 1025, 1, [1, 2, 7])]
    profile = ROUND.model_copy(update={"cache_tokens": 512})
    hits = [pooled_hit_rate(as_trace(lines), profile, workers) * 3075 for workers in (2, 3, 4)]
    assert hits == pytest.approx([0, 512, 1024])


def test_round_robin_falls_behind_just_past_its_capacity():
    lines = [line(n, 4096, 1, list(range(8 * n, 8 * n + 8))) for n in range(200)]
    below, above = (
        measure(*at_load(lines, load, 2, policy="round_robin"), Goal()) for load in (0.95, 1.1)
    )
    assert below.ttft_p99_s < 0.2 and above.ttft_p99_s > 0.8


def test_a_hot_prefix_keeps_every_worker_busy():
    trace, scenario = at_load(traces.hot_prefix(500), 0.8)
    ours = measure(trace, scenario, Goal())
    even = measure(trace, replace(scenario, policy="round_robin"), Goal())
    assert ours.imbalance < 0.15 and ours.ttft_p90_s < 1.15 * even.ttft_p90_s


def test_reuse_gives_way_gradually_past_saturation():
    lines = traces.agents(300)
    results = [measure(*at_load(lines, load), Goal()) for load in (0.5, 1.5, 3, 6)]
    assert results[-1].ttft_mean_s > 4 * results[0].ttft_mean_s
    assert all(result.hit_rate > 0.85 * result.pooled_hit_rate for result in results)
    assert results[-1].imbalance < 0.15


def test_slow_workers_get_less_and_beat_counting_requests():
    trace, scenario = at_load(traces.unrelated(250), 0.4, slowdowns=(1, 3))
    ours = Replay(trace, scenario).served
    blind = Replay(trace, replace(scenario, policy="least_loaded")).served
    assert sum(served.reservation.worker_id in "02" for served in ours) > 0.75 * len(ours)
    assert sum(served.ttft_s for served in ours) < 0.9 * sum(served.ttft_s for served in blind)
