"""A token's KV is a megabyte here, so a gigabyte a second moves a thousand tokens."""

from dataclasses import replace

import pytest

from prefixserve.deploy.simulator.bounds import floor_ttft_s
from prefixserve.deploy.simulator.profile import H100_8B, Profile
from prefixserve.deploy.simulator.replay import Replay, Scenario
from prefixserve.deploy.simulator.results import Goal, measure
from support import traces
from support.traces import as_trace, line

ROUND = Profile(
    step_s=0.01, token_s=0.01, pair_s=0, context_s=0, cache_tokens=2048, token_bytes=10**6
)
# The second prompt takes the whole device, and the third is the first again.
RETURNING = as_trace(
    [line(0, 1025, 1, [1, 2, 3]), line(100, 2000, 1, [4, 5, 6, 7]), line(200, 1025, 1, [1, 2, 3])]
)
LAST_STEP_S, COLD_S = 0.02, 10.26


def having(profile=ROUND, **fields):
    return profile.model_copy(update=fields)


@pytest.mark.parametrize(
    ("tiers", "ttft_s"),
    [
        ({}, COLD_S),
        ({"host_cache_tokens": 4096, "host_gb_per_s": 1}, 1.024 + LAST_STEP_S),
        (
            {"disk_cache_tokens": 4096, "disk_gb_per_s": 0.5, "host_gb_per_s": 1e6},
            2.049 + LAST_STEP_S,
        ),
        ({"host_cache_tokens": 4096, "host_gb_per_s": 0.09}, COLD_S),
    ],
    ids=["none", "host", "disk", "slower than computing"],
)
def test_an_evicted_prefix_takes_as_long_as_its_quickest_source(tiers, ttft_s):
    served = Replay(RETURNING, Scenario(having(**tiers), 1)).served
    assert served[-1].ttft_s == pytest.approx(ttft_s, abs=0.003)


def test_a_prefix_is_fetched_from_the_worker_that_has_it():
    trace = as_trace([line(0, 1025, 1, [1, 2, 3]), line(100, 1025, 1, [1, 2, 4])])
    scenario = Scenario(having(link_gb_per_s=2, host_gb_per_s=1e6), 2, "round_robin")
    assert Replay(trace, scenario).served[1].ttft_s == pytest.approx(0.512 + LAST_STEP_S, abs=0.003)
    assert measure(trace, scenario, Goal()).loaded == {"peer": 1024 / 2050}


def test_the_floor_counts_only_what_was_never_seen():
    assert floor_ttft_s(RETURNING, ROUND) == pytest.approx((COLD_S + 20.01 + LAST_STEP_S) / 3)


def test_a_split_prefill_spares_the_sequences_that_decode():
    trace = as_trace([line(0, 10, 50, [9]), line(0.5, 2049, 2, [1, 2, 3, 4, 5])])
    profile = having(cache_tokens=8192, link_gb_per_s=100)
    together, apart = (
        measure(trace, Scenario(profile, 1, prefill_workers=count), Goal()) for count in (0, 1)
    )
    assert together.token_gap_p99_s > 20 and apart.token_gap_p99_s < 0.04
    assert (apart.split_prefills, apart.hit_rate, apart.loaded) == (1, 0, {"peer": 2048 / 2059})


def test_with_every_tier_under_pressure_all_is_served_and_no_block_stays_in_use():
    sizes = {"cache_tokens": 40_000, "host_cache_tokens": 40_000, "disk_cache_tokens": 200_000}
    profile = having(H100_8B, **sizes, disk_gb_per_s=10, link_gb_per_s=25, workers_per_disk=2)
    scenario = Scenario(profile, 3, speed=20, routers=2, prefill_workers=1)
    trace = as_trace(traces.agents(120))
    replay = Replay(trace, scenario)
    assert all(each.finished_at_s < 1000 for each in replay.served)
    assert not any(worker.scheduler.pool.used for worker in replay.workers.values())
    tiered = measure(trace, scenario, Goal())
    bare = measure(trace, replace(scenario, profile=having(H100_8B, cache_tokens=40_000)), Goal())
    assert all(tiered.loaded.values()) and tiered.hit_rate > bare.hit_rate
